"""An editable graph of a `.tflite` file, converted from and to LiteRT's flatbuffer objects."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

from coshkeras.export.metadata import OUTPUT_NAMES

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
LINEAR_OPS = (*CONVOLUTIONS, "FULLY_CONNECTED")
_NONSERIALIZABLE_OPS = ("WHILE", "IF", "CALL_ONCE", "CUSTOM")  # `Graph` has only one subgraph.
_WEIGHT_ALIGNMENT = 16  # Required by the schema, because runtimes read weights in place.


@dataclass(eq=False)
class Tensor:
    """A graph tensor. A quantized value q represents (q - zero_point) · scale.

    Attributes:
        shape: The shape, with 1 for each dimension that depends on the batch size.
        signature: The shape with -1 for those dimensions, or `None` if there are none.
        data: The values of a constant, or `None`.
        scale: A scalar, or one value for each index along `axis`.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    signature: tuple[int, ...] | None = None
    data: Any = None
    scale: Any = None
    zero_point: int = 0
    axis: int = 0

    @classmethod
    def from_data(
        cls, data: Any, dtype: str = "float32", scale: Any = None, zero_point: int = 0
    ) -> Tensor:
        return cls(np.shape(data), dtype, None, np.asarray(data, dtype), scale, zero_point)

    def create_like(self, dtype: str = "float32", scale: Any = None, zero_point: int = 0) -> Tensor:
        """Return a new non-constant tensor of this shape."""
        return Tensor(self.shape, dtype, self.signature, None, scale, zero_point)

    def create_reshaped(self, *shape: int) -> Tensor:
        """Return a tensor with this batch dimension, type and quantization, followed by `shape`."""
        signature = self.signature and (self.signature[0], *shape)
        shape = (self.shape[0], *shape)
        return Tensor(shape, self.dtype, signature, None, self.scale, self.zero_point)

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def scalar(self) -> float | None:
        """The value of a single-element constant, or `None` for any other tensor."""
        return float(self.data.item()) if self.data is not None and self.data.size == 1 else None


@dataclass(eq=False)
class Op:
    """An operator. `opcode` names a `BuiltinOperator`, and `options` is its schema object."""

    opcode: str
    inputs: list[Any]  # Tensors, and `None` for an omitted optional input.
    outputs: list[Tensor]
    options: Any = None
    version: int = 1

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def activation(self) -> int:
        """The code of the fused activation, or 0 if there is none."""
        return int(getattr(self.options, "fusedActivationFunction", 0))

    @property
    def has_relu(self) -> bool:
        return bool(self.activation == schema.ActivationFunctionType.RELU)

    @property
    def has_kernel(self) -> bool:
        return self.opcode in LINEAR_OPS and self.inputs[1].data is not None

    @property
    def concatenates_channels(self) -> bool:
        last_axis = len(self.output.shape) - 1
        return self.opcode == "CONCATENATION" and self.options.axis in (-1, last_axis)

    def scale_outputs(self, gains: np.ndarray, offsets: Any = 0) -> None:
        """Fold the per-channel transform `gains · output + offsets` into the kernel and bias."""
        x, kernel, *bias = filter(None, self.inputs)
        unit_axes = () if self.opcode == "DEPTHWISE_CONV_2D" else (1,) * (len(kernel.shape) - 1)
        self.inputs = [
            x,
            Tensor.from_data(kernel.data * gains.reshape(-1, *unit_axes)),
            Tensor.from_data(offsets + gains * (bias[0].data if bias else 0)),
        ]


@dataclass
class Graph:
    """Operators in execution order, from `input` to `output` and any `extra_outputs`."""

    input: Tensor
    output: Tensor
    ops: list[Op] = field(default_factory=list)
    extra_outputs: list[Tensor] = field(default_factory=list)

    def get_consumers(self, tensor: Tensor) -> list[Op]:
        return [op for op in self.ops if tensor in op.inputs]

    def get_producer(self, tensor: Tensor) -> Any:
        """Return the op that computes `tensor`, or `None`."""
        return next((op for op in self.ops if tensor in op.outputs), None)

    def replace_op(self, old_op: Op, *new_ops: Op) -> None:
        index = self.ops.index(old_op)
        self.ops[index : index + 1] = new_ops

    def remove_unused_ops(self) -> None:
        required, used_ops = {self.output, *self.extra_outputs}, []
        for op in reversed(self.ops):
            if required.intersection(op.outputs):
                required.update(op.inputs)
                used_ops.append(op)
        self.ops = used_ops[::-1]


def read_graph(content: bytes) -> Graph:
    """Return the main subgraph of a single-input file."""
    model: Any = flatbuffer_utils.convert_bytearray_to_object(content)
    subgraph = model.subgraphs[0]
    tensors = [_read_tensor(tensor, model.buffers[tensor.buffer]) for tensor in subgraph.tensors]
    ops = [
        Op(
            str(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)),
            [tensors[index] if index >= 0 else None for index in op.inputs],
            [tensors[index] for index in op.outputs],
            op.builtinOptions,
            model.operatorCodes[op.opcodeIndex].version,
        )
        for op in subgraph.operators or ()
    ]
    output, *extra_outputs = (tensors[index] for index in subgraph.outputs)
    return Graph(tensors[subgraph.inputs[0]], output, ops, extra_outputs)


def _read_tensor(stored: Any, buffer: Any) -> Tensor:
    shape = tuple(map(int, () if stored.shape is None else stored.shape))
    tensor = Tensor(shape, flatbuffer_utils.type_to_name(stored.type).lower())
    if stored.shapeSignature is not None:
        tensor.signature = tuple(map(int, stored.shapeSignature))
    if buffer.data is not None:
        tensor.data = np.frombuffer(buffer.data.tobytes(), tensor.dtype).reshape(shape)
    if stored.quantization and stored.quantization.scale is not None:
        tensor.scale = stored.quantization.scale.squeeze()
        tensor.zero_point = int(stored.quantization.zeroPoint[0])
        tensor.axis = stored.quantization.quantizedDimension
    return tensor


def write_graph(graph: Graph, outputs: Sequence[Tensor] = ()) -> bytes:
    """Serialize `graph`. If `outputs` is not empty, it replaces the graph's outputs."""
    operands = (tensor for op in graph.ops for tensor in (*op.inputs, *op.outputs) if tensor)
    tensors = _index_items([graph.input, *operands])
    codes = _index_items((op.opcode, op.version) for op in graph.ops)
    constants = (tensor.data.tobytes() for tensor in tensors if tensor.data is not None)
    buffers = _index_items([b"", *constants])

    subgraph: Any = schema.SubGraphT(
        tensors=[_build_tensor(tensor, buffers) for tensor in tensors],
        inputs=[tensors[graph.input]],
        outputs=[tensors[tensor] for tensor in outputs or [graph.output, *graph.extra_outputs]],
        operators=[_build_operator(op, codes[op.opcode, op.version], tensors) for op in graph.ops],
    )
    endpoints = [("images", subgraph.inputs[0]), *zip(OUTPUT_NAMES, subgraph.outputs, strict=False)]
    for name, index in endpoints:
        subgraph.tensors[index].name = name
    input_map, *output_maps = (schema.TensorMapT(*endpoint) for endpoint in endpoints)
    model = _CompactModel(
        version=3,
        operatorCodes=[_build_operator_code(*code) for code in codes],
        subgraphs=[subgraph],
        buffers=[schema.BufferT(np.frombuffer(raw, "uint8") if raw else None) for raw in buffers],
        signatureDefs=[schema.SignatureDefT([input_map], output_maps, "serving_default")],
    )
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


class _CompactModel(schema.ModelT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> Any:
        return super().Pack(_CompactBuilder(builder))


@dataclass
class _CompactBuilder:
    """A builder proxy that stores equal arrays once and aligns weights, which LiteRT's does not.

    Every output channel of every kernel and bias has an eight-byte zero point of 0.
    """

    builder: Any
    offsets: dict[tuple[np.dtype, bytes], int] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def CreateNumpyVector(self, array: np.ndarray) -> int:
        if (key := (array.dtype, array.tobytes())) not in self.offsets:
            if array.dtype == "uint8":
                self.builder.Prep(_WEIGHT_ALIGNMENT, array.size)
            self.offsets[key] = self.builder.CreateNumpyVector(array)
        return self.offsets[key]


def _index_items(items: Iterable[Any]) -> dict[Any, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


def _build_tensor(tensor: Tensor, buffers: dict[bytes, int]) -> Any:
    stored = schema.TensorT(
        shape=list(tensor.shape),
        shapeSignature=tensor.signature and list(tensor.signature),
        type=getattr(schema.TensorType, tensor.dtype.upper()),
        buffer=0 if tensor.data is None else buffers[tensor.data.tobytes()],
    )
    if tensor.scale is not None:
        scales = np.asarray(tensor.scale, "float32").ravel()
        zero_points = np.full(len(scales), tensor.zero_point, "int64")
        stored.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=tensor.axis
        )
    return stored


def _build_operator(op: Op, opcode_index: int, tensors: dict[Tensor, int]) -> Any:
    options_name = type(op.options).__name__.removesuffix("T") if op.options else "NONE"
    return schema.OperatorT(
        opcodeIndex=opcode_index,
        inputs=[tensors.get(tensor, -1) for tensor in op.inputs],
        outputs=[tensors[tensor] for tensor in op.outputs],
        builtinOptionsType=getattr(schema.BuiltinOptions, options_name),
        builtinOptions=op.options,
    )


def _build_operator_code(opcode: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, opcode)
    return schema.OperatorCodeT(min(code, 127), builtinCode=code, version=version)


def build_evaluator(
    graph: Graph, outputs: Sequence[Tensor]
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function that computes the tensors `outputs` from a value of the graph's input."""
    interpreter = Interpreter(model_content=write_graph(graph, outputs))
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def evaluate_outputs(x: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(input_index, x.astype(graph.input.dtype))
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return evaluate_outputs


def fold_constants(content: bytes) -> bytes:
    """Precompute the constant subexpressions that the converter skips because they are large.

    A file with two outputs is always serialized again, because that names the outputs.
    """
    graph = read_graph(content)
    constants: set[Tensor] = set()
    for op in graph.ops:
        inputs = [*filter(None, op.inputs)]
        if inputs and all(tensor.data is not None or tensor in constants for tensor in inputs):
            constants.update(op.outputs)
    is_serializable = not any(op.opcode in _NONSERIALIZABLE_OPS for op in graph.ops)
    if not (is_serializable and (constants or graph.extra_outputs)):
        return content
    constant_graph = Graph(
        graph.input, graph.output, [op for op in graph.ops if op.output in constants]
    )
    graph.ops = [op for op in graph.ops if op.output not in constants]
    if weights := [*_index_items(x for op in graph.ops for x in op.inputs if x in constants)]:
        arrays = build_evaluator(constant_graph, weights)(np.zeros(graph.input.shape))
        for weight, array in zip(weights, arrays, strict=True):
            weight.data = array
    return write_graph(graph)


def count_multiply_adds(content: bytes) -> int:
    """Count the multiply-adds of a file's convolutions and matrix products for one image."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    (details,) = interpreter.get_input_details()
    interpreter.set_tensor(details["index"], np.ones(details["shape"], details["dtype"]))
    interpreter.invoke()  # This resolves the dynamic shapes.
    shapes = {item["index"]: item["shape"].tolist() for item in interpreter.get_tensor_details()}
    model: Any = flatbuffer_utils.convert_bytearray_to_object(content)
    total = 0
    for op in model.subgraphs[0].operators or ():
        opcode = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
        if opcode in LINEAR_OPS:
            total += math.prod(shapes[op.inputs[1]]) * math.prod(shapes[op.outputs[0]][:-1])
        elif opcode == "BATCH_MATMUL":
            depth = shapes[op.inputs[0]][-2 if op.builtinOptions.adjX else -1]
            total += depth * math.prod(shapes[op.outputs[0]])
    return total
