"""The flash and RAM of each member of the shearlite family, known before it is built or trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coshkeras.utils.budget import (
    MIN_GATHERED_ROWS,
    S3_MAX_UNTILED_INT8,
    MemoryUse,
    align_size,
    plan_buffers,
)
from coshkeras.zoo.models import shearlite_family as family

# Upper bounds on what a `micro` file spends beside its kernels and its activations. A channel has
# a bias and scales in the file, and a multiplier and a shift in the arena. The base covers the
# head, with the ops that break ties in its softmax.
_FLASH_PER_CHANNEL, _FLASH_PER_OP, _FLASH_BASE = 17, 330, 3700
_ARENA_PER_CHANNEL, _ARENA_PER_OP, _ARENA_BASE = 8, 250, 4500
_FLASH_PER_CLASS, _ARENA_PER_CLASS = 8, 16
_PLANNER_BYTES = 6000  # What the planner itself uses, in the space that activations later take.
_DEPTHWISE_SCRATCH = 4464  # CMSIS-NN's, on a Cortex-M55.
_THUMBNAIL_OP_COUNT = 5


@dataclass
class _OpChain:
    """The ops of an export up to the last maps. Each reads the output of the one before.

    Attributes:
        sides: The height and width of the last output.
        channels: Its channel count.
        output_bytes: The size of the input, then of each op's output.
        scratch_bytes: Each convolution's scratch on a Cortex-M4 and on a Cortex-M55, by its step.
    """

    sides: list[int]
    channels: int
    output_bytes: list[int]
    scratch_bytes: dict[int, tuple[int, int]] = field(default_factory=dict)
    weight_count: int = 0
    channel_count: int = 0

    def add_convolution(self, convolution: family.Convolution) -> None:
        _, filters, kernel_size, strides, padding = convolution
        if padding == "same" and strides == 2:
            # The export pads explicitly where the ESP32-S3's depthwise kernel would do so wrongly.
            parities = {side % 2 for side in self.sides}
            padded_bytes = math.prod(side + side % 2 + 2 for side in self.sides) * self.channels
            if parities == {0, 1} or (parities == {0} and padded_bytes > S3_MAX_UNTILED_INT8):
                self.output_bytes.append(padded_bytes)
        margin = kernel_size - 1 if padding == "valid" else 0
        window = kernel_size**2 * (self.channels if filters else 1)
        scratch = 4 * align_size(window, 4), 4 * align_size(window) * (kernel_size > 1)
        self.scratch_bytes[len(self.output_bytes)] = scratch if filters else (0, _DEPTHWISE_SCRATCH)
        self.sides = [math.ceil((side - margin) / strides) for side in self.sides]
        self.channels = filters or self.channels
        self.output_bytes.append(math.prod(self.sides) * self.channels)
        self.weight_count += window * self.channels
        self.channel_count += self.channels

    def compute_plan(self, retained_step: int | None) -> int:
        """Return the most activation bytes. The output of `retained_step` is kept to the end."""
        tensors = [
            (size, step, len(self.output_bytes) if step == retained_step else step + 1)
            for step, size in enumerate(self.output_bytes)
        ]
        scratch_lists = (
            [(sizes[core], step, step) for step, sizes in self.scratch_bytes.items() if sizes[core]]
            for core in (0, 1)
        )
        plans = [plan_buffers([*tensors, *scratch]) for scratch in ([], *scratch_lists)]
        return max(plans) + max(_PLANNER_BYTES - plans[0], 0)


def estimate_memory_use(model: str, arguments: Mapping[str, Any]) -> MemoryUse:
    """Return an upper bound on the memory of the family member `model`, whatever its weights.

    `arguments` are those of its builder, including `input_shape` and `classes`.
    """
    (*size, channels), classes = arguments["input_shape"], arguments["classes"]
    strides = arguments.get("stem_strides") or family.compute_stem_strides(size)
    sides = [max(side, family.compute_min_side(strides)) for side in size]
    chain = _OpChain(sides, channels, [math.prod(size) * channels])
    if sides != size:
        chain.output_bytes.append(math.prod(sides) * channels)
    filters = 32 if channels in (1, 3) else 26 + 2 * channels
    stem = family.Convolution("features", filters, strides + 2, strides)
    if channels == 1 and stem.kernel_size >= MIN_GATHERED_ROWS:
        # The export reshapes the image, gathers each window's rows, and transposes them.
        row_count = ((sides[0] - stem.kernel_size) // strides + 1) * stem.kernel_size
        chain.output_bytes += [math.prod(sides), *[row_count * sides[1]] * 2]
        chain.weight_count += 4 * row_count
    chain.add_convolution(stem)

    stem_step, feature_count = None, 0
    if arguments.get("thumbnail"):
        pools = zip(chain.sides, family.compute_thumbnail_pool_size(chain.sides), strict=True)
        stem_step = len(chain.output_bytes) - 1
        feature_count = math.prod(side // pool_size for side, pool_size in pools)
    for convolution in family.iterate_convolutions(model):
        chain.add_convolution(convolution)
    feature_count += chain.channels

    op_count = len(chain.output_bytes) + _THUMBNAIL_OP_COUNT * (stem_step is not None)
    flash = chain.weight_count + (feature_count + _FLASH_PER_CLASS) * classes
    flash += _FLASH_PER_CHANNEL * chain.channel_count + _FLASH_PER_OP * op_count + _FLASH_BASE
    ram = chain.compute_plan(stem_step) + _ARENA_PER_CLASS * classes
    ram += _ARENA_PER_CHANNEL * chain.channel_count + _ARENA_PER_OP * op_count + _ARENA_BASE
    return MemoryUse(flash, ram)
