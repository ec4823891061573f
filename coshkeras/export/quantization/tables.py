"""Elementwise functions of one tensor as lookup tables, which are exact in int8 in any runtime."""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from coshkeras.export.flatbuffer import Graph, Op, Tensor, build_evaluator

INT8_VALUES = np.arange(-128, 128)
_PRIOR_WEIGHT = 16  # In a refit, an entry's analytic value counts as this many samples.
_CHEAP_OPS = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "RELU", "RELU6", "LOGISTIC", "TANH")
_ROOT_OPS = ("SQRT", "RSQRT", "LOG")
_ELEMENTWISE_OPS = (
    *(*_CHEAP_OPS, *_ROOT_OPS, "DIV", "POW", "SQUARE", "EXP", "ELU", "GELU", "SIN", "COS", "SIGN"),
    *("FLOOR", "CEIL", "ROUND", "CAST", "SELECT", "SELECT_V2", "LOGICAL_AND", "LOGICAL_NOT"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
)


class TableOptions(NamedTuple):
    """The options of a "TABLE" op. `is_root` means that `function` amplifies small values."""

    function: Callable[[np.ndarray], np.ndarray]
    is_root: bool


def fuse_elementwise_ops(graph: Graph) -> None:
    """Fuse each expression of a single tensor into a "TABLE" op, unless all its ops are cheap."""
    arguments: dict[Tensor, Tensor] = {}
    expressions: dict[Tensor, list[Op]] = {}
    for op in graph.ops:
        variables = [x for x in op.inputs if x and x.scalar is None]
        sources = {arguments.get(x, x) for x in variables}
        if op.opcode in _ELEMENTWISE_OPS and len(sources) == 1:
            source = sources.pop()
            if source.dtype == "float32" and source.data is None:
                arguments[op.output] = source
                previous_ops = (step for x in variables for step in expressions.get(x, ()))
                expressions[op.output] = list(dict.fromkeys([*previous_ops, op]))

    for y, ops in expressions.items():
        opcodes = {op.opcode for op in ops}
        is_quadratic = any(op.opcode == "MUL" and op.inputs[1].data is None for op in ops)
        if y.dtype == "float32" and (is_quadratic or not opcodes.issubset(_CHEAP_OPS)):
            function = _compile_expression(Graph(arguments[y], y, ops))
            options = TableOptions(function, not opcodes.isdisjoint(_ROOT_OPS))
            graph.replace_op(ops[-1], Op("TABLE", [arguments[y]], [y], options))
    graph.remove_unused_ops()


def _compile_expression(expression: Graph) -> Callable[[np.ndarray], np.ndarray]:
    """Return `expression` as a function of a vector of 256 values."""
    expression = deepcopy(expression)
    shape = (*[1] * (len(expression.output.shape) - 1), len(INT8_VALUES))
    for tensor in (expression.input, *(op.output for op in expression.ops)):
        tensor.shape, tensor.signature = shape, None
    return lambda x: build_evaluator(expression, [expression.output])(x.reshape(shape))[0].ravel()


def build_lookup(x: Tensor, entries: np.ndarray, y: Tensor) -> list[Op]:
    """Build the ops that set `y` to the real value in `entries` for each int8 value of `x`."""
    values = np.nan_to_num(entries / y.scale + y.zero_point, nan=y.zero_point)
    table = Tensor.from_data(values.round().clip(-128, 127), "int8", y.scale, y.zero_point)
    signed_index, index = x.create_like("int32"), x.create_like("int32")
    return [
        Op("CAST", [x], [signed_index]),
        Op("ADD", [signed_index, Tensor.from_data(128, "int32")], [index], schema.AddOptionsT()),
        Op("GATHER", [table, index], [y], schema.GatherOptionsT(), version=2),
    ]


def refit_tables(
    graph: Graph, outputs: list[Tensor], targets: list[list[np.ndarray]], images: np.ndarray
) -> None:
    """Set each table entry to the mean float output of the elements that look it up.

    Near zero, a root amplifies any bias that earlier rounding has left.

    Args:
        graph: The quantized graph.
        outputs: The output tensors of the tables to refit.
        targets: For each image, the float values of `outputs`.
        images: Pixels from 0 to 255.
    """
    tables, index_tensors = zip(*(graph.get_producer(y).inputs for y in outputs), strict=True)
    indices = [*map(build_evaluator(graph, index_tensors), images[:, None] - 128.0)]
    for position, table in enumerate(tables):
        index, target = (np.ravel([row[position] for row in rows]) for rows in (indices, targets))
        totals = np.bincount(index, target / table.scale + table.zero_point, len(INT8_VALUES))
        counts = np.bincount(index, minlength=len(INT8_VALUES))
        means = (totals + _PRIOR_WEIGHT * table.data.astype("float64")) / (counts + _PRIOR_WEIGHT)
        table.data = means.round().clip(-128, 127).astype("int8")


def fuse_divisions_by_max(graph: Graph) -> None:
    """Fuse x / maximum(max(x), epsilon), the trace of `ImageScaling`, into "DIVIDE_BY_MAX"."""
    for op in list(graph.ops):
        clamp = graph.get_producer(op.inputs[1]) if op.opcode == "DIV" else None
        reduction = (
            graph.get_producer(clamp.inputs[0]) if clamp and clamp.opcode == "MAXIMUM" else None
        )
        if reduction and reduction.opcode == "REDUCE_MAX" and reduction.inputs[0] is op.inputs[0]:
            graph.replace_op(op, Op("DIVIDE_BY_MAX", [op.inputs[0], reduction.output], op.outputs))
    graph.remove_unused_ops()


def build_division_by_max(x: Tensor, maximum: Tensor, y: Tensor) -> list[Op]:
    """Build `y = x / maximum` for non-negative `x`. An integer DIV is slower than a small CNN.

    Eight bits cannot represent every reciprocal, so an exact power of two is applied first.
    """
    divisors = np.maximum(INT8_VALUES + 128, 1)
    powers = 2.0 ** np.floor(np.log2(255 / divisors))
    power, shifted = maximum.create_like("int8", 1, -128), x.create_like("int8", x.scale, -128)
    reciprocal = maximum.create_like("int8", 1 / (128 * 255 * x.scale), -128)
    return [
        *build_lookup(maximum, powers, power),
        *build_lookup(maximum, 1 / (divisors * powers * x.scale), reciprocal),
        Op("MUL", [x, power], [shifted], schema.MulOptionsT(), version=3),
        Op("MUL", [shifted, reciprocal], [y], schema.MulOptionsT(), version=2),
    ]
