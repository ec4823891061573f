"""The docs' lists of built-in Keras layers that are safe, and unsafe, on complex tensors."""

import re

import keras
import numpy as np
import pytest
from support import ROOT, assert_close, random_normal, to_numpy

from coshkeras.ops import from_complex, to_complex

SECTION = (
    (ROOT / "docs/layers.md").read_text().split("### Built-in Keras layers")[1].split("\n#")[0]
)
ARGUMENTS = {
    "AveragePooling": (2,),
    "CenterCrop": (2, 3),
    "Cropping": (1,),
    "Dense": (4,),
    "Conv": (4, 1),
    "Dropout": (0.5,),
    "SpatialDropout": (0.5,),
    "MaxPooling": (2,),
    "RepeatVector": (2,),
    "Reshape": ((4, -1),),
    "Resizing": (3, 5),
}
MERGING = "Add", "Subtract", "Average", "Concatenate", "Multiply"


def find_listed_layers(pattern):
    """Return the layer names in the matches of `pattern`, with * expanded to 1D, 2D and 3D."""
    names = re.findall(r"`([\w*]+)`", " ".join(re.findall(pattern, SECTION, re.M | re.S)))
    assert names
    return sorted({name.replace("*", rank) for name in names for rank in ("1D", "2D", "3D")})


def build_function_and_input(name):
    """Return the layer as a seeded function of one array, and an input for it."""
    family, rank = re.fullmatch(r"(\D+)(?:(\d)D)?", name).groups()

    def apply_layer(x):
        keras.utils.set_random_seed(0)
        layer = getattr(keras.layers, name)(*ARGUMENTS.get(family, ()))
        return to_numpy(layer([x, np.flip(x, 1).copy()] if name in MERGING else x, training=True))

    return apply_layer, random_normal(
        3, *[4] * (0 if name == "RepeatVector" else int(rank or 2)), 4
    )


@pytest.mark.parametrize("name", find_listed_layers(r"^- \*\*Safe(.*?)(?=^-)"))
def test_safe_layer_is_linear_over_complex_numbers(name):
    function, x = build_function_and_input(name)
    z = to_complex(x)
    expected = function(z.real) + 1j * function(z.imag)
    assert_close(function(x), from_complex(expected))
    assert_close(function(from_complex((2 + 1j) * z)), from_complex((2 + 1j) * expected))


@pytest.mark.parametrize("name", find_listed_layers(r"^- \*\*Split(.*?)^$"))
def test_a_split_layer_acts_on_each_part(name):
    function, x = build_function_and_input(name)
    assert_close(function(x), from_complex(function(x[..., :2]) + 1j * function(x[..., 2:])))


@pytest.mark.parametrize("name", find_listed_layers(r"^\| (`.*?) \|"))
def test_unsafe_layer_is_not_phase_equivariant(name):
    function, x = build_function_and_input(name)
    rotation = 0.6 + 0.8j
    rotated = to_complex(function(from_complex(rotation * to_complex(x))))
    expected = to_complex(function(x)) * rotation ** (2 if name == "Multiply" else 1)
    assert abs(rotated - expected).max() > 0.01
