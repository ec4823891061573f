"""Stateless `keras.ops` functions."""

from coshkeras.ops.complex import from_complex, join_parts, split_parts, to_complex

__all__ = ["from_complex", "join_parts", "split_parts", "to_complex"]
