"""Limits on a model's flash and RAM, and how TFLite Micro lays out that RAM."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from coshkeras.utils.validation import InvalidArgumentError

# The largest depthwise inputs, in bytes, that the ESP32-S3 kernels process without tiling.
S3_MAX_UNTILED_INT8, S3_MAX_UNTILED_INT16 = 40 * 1024, 48 * 1024
# An export gathers a one-channel convolution's rows from this height. Below it, that is slower.
MIN_GATHERED_ROWS = 5
_ALIGNMENT = 16
_UNITS = {"": 1, "k": 1000, "m": 1000**2, "ki": 1024, "mi": 1024**2}


class MemoryUse(NamedTuple):
    """The bytes of a `micro` export's model array, and of its arena."""

    flash: int
    ram: int

    def format_options(self) -> str:
        """Return the command's options for the smallest budget in whole KB that allows this."""
        return f"--flash {math.ceil(self.flash / 1000)}KB --ram {math.ceil(self.ram / 1000)}KB"


@dataclass(frozen=True)
class Budget:
    """The most bytes for a `micro` export's model array and its arena. `None` is no limit."""

    flash: int | None = None
    ram: int | None = None

    @classmethod
    def parse_limits(cls, flash: int | str | None, ram: int | str | None) -> Budget | None:
        """Accept byte counts, or text with a unit. Return `None` if there is no limit.

        >>> Budget.parse_limits("56KB", "1.5 MiB")
        Budget(flash=56000, ram=1572864)
        """
        if flash is None and ram is None:
            return None
        return cls(_parse_byte_count("flash", flash), _parse_byte_count("ram", ram))

    def allows_use(self, use: MemoryUse) -> bool:
        return use.flash <= (self.flash or math.inf) and use.ram <= (self.ram or math.inf)

    def __str__(self) -> str:
        return ", ".join(f"{name}={size:,} bytes" for name, size in vars(self).items() if size)


def _parse_byte_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    text = str(value) if isinstance(value, str | Integral) else ""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([km]i?|)b?", text.strip().lower())
    if not match or (count := round(float(match[1]) * _UNITS[match[2]])) < 1:
        raise InvalidArgumentError(name, "must be a size such as 56KB, 64KiB or 1MB", value)
    return count


def align_size(size: int, multiple: int = _ALIGNMENT) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


def plan_buffers(buffers: Sequence[tuple[int, int, int]]) -> int:
    """Return the bytes in which TFLite Micro's greedy planner places (size, first, last) buffers.

    `first` and `last` are the steps between which a buffer is in use.

    >>> plan_buffers([(64, 0, 1), (32, 1, 2), (16, 2, 3)])
    96
    """
    aligned = [(align_size(size), first, last) for size, first, last in buffers]
    allocations: list[tuple[int, int, int, int]] = []  # Offset, end, first step and last step.
    for size, first, last in sorted(aligned, key=lambda item: item[0])[::-1]:
        offset = 0
        for other_offset, other_end, other_first, other_last in sorted(allocations):
            if other_first <= last and first <= other_last:
                if other_offset - offset >= size:
                    break
                offset = max(offset, other_end)
        allocations.append((offset, offset + size, first, last))
    return max(end for _, end, _, _ in allocations)
