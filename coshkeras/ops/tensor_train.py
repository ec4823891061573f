"""Products with a matrix that is stored as a tensor train."""

import math
from collections.abc import Callable, Sequence

from keras import ops

from coshkeras.ops.complex import to_block_matrix
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.tensors import Shape, Tensor, broadcast_matmul


def multiply_tensor_train(x: Tensor, cores: Sequence[Tensor], complex_valued: bool) -> Tensor:
    """Multiply (rows, inputs) `x` by the matrix of `cores`, each (rank, input, output, rank)."""
    matrices = []  # Each (output·part·rank, part·rank·input).
    for core in cores:
        rank, inputs, outputs, _ = core.shape
        matrix = ops.reshape(ops.moveaxis(core, 2, 0), (outputs, rank * inputs, -1))
        matrix = to_block_matrix(matrix) if complex_valued else matrix
        matrices.append(ops.reshape(ops.swapaxes(matrix, 1, 2), (-1, matrix.shape[1])))
    modes = [core.shape[1:3] for core in cores]
    return apply_rule(select_tensor_train_method)(x, matrices, modes, 2 if complex_valued else 1)


def select_tensor_train_method(
    target: Target,
) -> Callable[[Tensor, list[Tensor], list[Shape], int], Tensor]:
    return _contract_batch_last if target is Target.KERAS else _contract_batch_first


def _contract_batch_last(
    x: Tensor, matrices: list[Tensor], modes: list[Shape], parts: int
) -> Tensor:
    """Keep each rank axis beside the next input mode, so that no intermediate is transposed."""
    # state: (output modes so far, part·rank·mode, remaining input modes·rows)
    state, output_size = ops.swapaxes(x, 0, 1), 1
    for matrix, (_, outputs) in zip(matrices, modes, strict=True):
        leading = (output_size,) if output_size > 1 else ()
        state = broadcast_matmul(matrix, ops.reshape(state, (*leading, matrix.shape[1], -1)))
        output_size *= outputs
    state = ops.swapaxes(ops.reshape(state, (output_size, parts, -1)), 0, 2)  # (rows, part, output)
    return ops.reshape(state, (-1, parts * output_size))


def _contract_batch_first(
    x: Tensor, matrices: list[Tensor], modes: list[Shape], parts: int
) -> Tensor:
    """Apply each core as a plain dense layer, which every runtime supports and quantizes."""
    state, output_size, remaining_size = x, 1, x.shape[1] // parts
    for matrix, (inputs, outputs) in zip(matrices, modes, strict=True):
        output_size, remaining_size = output_size * outputs, remaining_size // inputs
        row_count, column_count = matrix.shape
        state = ops.swapaxes(ops.reshape(state, (-1, column_count, remaining_size)), 1, 2)
        state = ops.matmul(ops.reshape(state, (-1, column_count)), ops.transpose(matrix))
        state = ops.swapaxes(ops.reshape(state, (-1, remaining_size, row_count)), 1, 2)
    return ops.reshape(
        ops.swapaxes(ops.reshape(state, (-1, output_size, parts)), 1, 2), (-1, parts * output_size)
    )


def expand_tensor_train(cores: Sequence[Tensor], complex_valued: bool) -> Tensor:
    """Return the full (inputs, outputs) matrix, or (inputs, 2·outputs) if it is complex."""
    inputs = math.prod(core.shape[1] for core in cores)
    identity = ops.eye(inputs, inputs * (2 if complex_valued else 1), dtype=cores[0].dtype)
    return multiply_tensor_train(identity, cores, complex_valued)
