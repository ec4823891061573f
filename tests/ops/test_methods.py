"""Every method of every op, forced, against NumPy on every backend."""

import ast
import importlib
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracles import (
    build_randomized,
    compute_layer_output,
    compute_pyramid,
    compute_shearlets,
    contract_tensor_train,
)
from support import assert_close, compile_inference, compute_gradients, random_normal, to_numpy

from coshkeras import activations, layers, ops
from coshkeras.data import load_dataset
from coshkeras.filters import ShearletBank
from coshkeras.ops import chunks, from_complex, to_complex
from coshkeras.ops.dispatch import Target, use_target
from coshkeras.ops.shearlets import select_filters

pytestmark = pytest.mark.every_backend

STRIDED = {"strides": (2, 2), "padding": "same"}
DILATED = {"strides": (1, 2), "dilation_rate": (2, 1)}
# The rule selects this method only without dilation.
SUPPORTED_GEOMETRIES = {
    "_convolve_bases_depthwise": [STRIDED],
}
TOLERANCES = {"_approximate_modulus": 0.011, "_filter_by_strips": 0.015}


def compare_circular(method):
    pool = 2 if method == "_convolve_by_circulants" else 1
    pooled = keras.layers.AveragePooling2D(pool)
    x = random_normal(4, 9, 12, 2)
    yield layers.CoShRem(pool_size=pool)(x), pooled(from_complex(compute_shearlets(x)))
    x = random_normal(4, 12, 11, 2)
    layer = build_randomized(layers.ShearletConv2D(2, 3, pool_size=pool, **DILATED), x)
    yield layer(x), pooled(compute_layer_output(layer, compute_shearlets(x), DILATED))


def compare_planes(method):
    x = random_normal(2, 20, 27, 2)
    bank = {"wavelet_support": 8, "gaussian_support": 9}
    yield layers.CoShRem(**bank)(x), from_complex(compute_shearlets(x, ShearletBank(**bank)))
    expected = from_complex(compute_shearlets(to_complex(x), ShearletBank(**bank)))
    yield layers.CoShRem(**bank, complex_images=True)(x), expected


def compare_complex_convolution(method):
    x = random_normal(2, 8, 9, 4)
    for geometry in STRIDED, DILATED:
        layer = build_randomized(layers.ComplexConv2D(3, (3, 2), **geometry), x)
        yield layer(x), compute_layer_output(layer, to_complex(x), geometry)


def run_layer(layer, x):
    """Compile on JAX, which in eager mode would compile each small op separately."""
    return (compile_inference(layer) if keras.backend.backend() == "jax" else layer)(x)


def compare_real_convolution(method):
    x = random_normal(2, 9, 4, 3, 4)
    for geometry in {"padding": "valid"}, {"padding": "same", "strides": (2, 1, 2)}:
        layer = build_randomized(layers.ComplexConv3D(3, (5, 2, 3), **geometry), x)
        yield run_layer(layer, x), compute_layer_output(layer, to_complex(x), geometry)


def compare_groups(method):
    x = random_normal(2, 8, 9, 6)
    layer = build_randomized(layers.ComplexConv2D(6, 2, groups=3, **STRIDED), x)
    yield run_layer(layer, x), compute_layer_output(layer, to_complex(x), STRIDED)
    layer = build_randomized(layers.DCFConv(6, 3, groups=6, **DILATED), x)
    yield run_layer(layer, x), compute_layer_output(layer, x, DILATED)


def compare_decomposed(method):
    x = random_normal(2, 8, 9, 4)
    for geometry in SUPPORTED_GEOMETRIES.get(method, [STRIDED, DILATED]):
        layer = build_randomized(layers.DCFConv(3, 3, 3, True, **geometry), x)
        yield layer(x), compute_layer_output(layer, to_complex(x), geometry)


def compare_complex_dense(method):
    x = random_normal(3, 8)
    layer = build_randomized(layers.ComplexDense(5), x)
    kernel, bias = map(to_complex, layer.get_weights())
    yield layer(x), from_complex(to_complex(x) @ kernel + bias)


def compare_tensor_train(method):
    for complex_valued, to_array in (True, to_complex), (False, np.asarray):
        x = random_normal(3, 48 if complex_valued else 24)
        layer = build_randomized(layers.TTDense(30, 2, (4, 3, 2), (2, 3, 5), complex_valued), x)
        *cores, bias = map(to_array, layer.get_weights())
        expected = to_array(x) @ contract_tensor_train(cores) + bias
        yield layer(x), from_complex(expected) if complex_valued else expected


def compare_axes(method):
    x = random_normal(2, 101, 10, 2)
    yield layers.WaveletMRD("db2", 1)(x), compute_pyramid(x, "db2", 1)


def compare_haar(method):
    x = random_normal(2, 7, 10, 2)
    yield layers.HaarMRD(2)(x), compute_pyramid(x, "haar", 2)


def compare_pool(method):
    levels = [random_normal(2, 3, units) for units in (3, 7)]
    block = np.stack([np.pad(x, ((0, 0), (0, 0), (7 - x.shape[2], 0))) for x in levels], -1)
    windows = sliding_window_view(block.swapaxes(1, 2), (3, 2, 2), (1, 2, 3))[:, ::2]
    for mode, combine in ("max", np.max), ("average", np.mean):
        yield layers.WavPool3D((3, 2, 4), (2, 1, 1), mode)(levels), combine(windows, (4, 5, 6))


def compare_modulus(method):
    z = random_normal(500, 2)
    ratios = to_numpy(activations.modulus(keras.ops.convert_to_tensor(z))) / abs(to_complex(z))
    yield ratios, np.ones((500, 1))


COMPARISONS = {
    "select_circular_method": compare_circular,
    "select_planes_method": compare_planes,
    "select_complex_method": compare_complex_convolution,
    "select_real_method": compare_real_convolution,
    "select_groups_method": compare_groups,
    "select_decomposed_method": compare_decomposed,
    "select_matmul_method": compare_complex_dense,
    "select_tensor_train_method": compare_tensor_train,
    "select_axes_method": compare_axes,
    "select_haar_method": compare_haar,
    "select_pooling_method": compare_pool,
    "select_modulus_method": compare_modulus,
}


def find_methods():
    """Yield each function that a rule can return. Parsing the source keeps the list complete."""
    for path in sorted(Path(ops.__file__).parent.glob("*.py")):
        nodes = ast.parse(path.read_bytes()).body
        functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        for rule in (name for name in functions if name.endswith("_method")):
            returns = [node for node in ast.walk(functions[rule]) if isinstance(node, ast.Return)]
            descendants = [descendant for node in returns for descendant in ast.walk(node)]
            called = {
                descendant.func for descendant in descendants if isinstance(descendant, ast.Call)
            }
            names = {
                descendant.id
                for descendant in descendants
                if isinstance(descendant, ast.Name) and descendant not in called
            }
            yield from ((path.stem, rule, name) for name in sorted(names & functions.keys()))


def test_every_rule_has_a_comparison():
    assert {rule for _, rule, _ in find_methods()} == set(COMPARISONS)


@pytest.mark.parametrize(("module", "rule", "method"), list(find_methods()))
def test_method_matches_numpy(module, rule, method, monkeypatch):
    module, rule_calls = importlib.import_module(f"coshkeras.ops.{module}"), []
    monkeypatch.setattr(
        module, rule, lambda *arguments: rule_calls.append(1) or getattr(module, method)
    )
    for actual, expected in COMPARISONS[rule](method):
        assert_close(actual, expected, TOLERANCES.get(method, 2e-5))
    assert rule_calls


@pytest.mark.parametrize("batch", [4, 3])  # With 3, TensorFlow's batch size is dynamic.
def test_chunked_pooled_shearlets_match_numpy(batch, monkeypatch):
    x, map_calls, original_map = random_normal(4, 58, 60, 2), [], keras.ops.map
    monkeypatch.setattr(chunks, "_VALUES_PER_CORE", 0)
    monkeypatch.setattr(
        keras.ops, "map", lambda *arguments: map_calls.append(1) or original_map(*arguments)
    )
    layer = layers.CoShRem(activation="modulus", pool_size=2)
    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    expected = abs(compute_shearlets(x)).reshape(4, 29, 2, 30, 2, -1).mean(axis=(2, 4))
    assert_close(model.predict(x, batch, verbose=0), expected, 2e-5)
    assert map_calls


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="only XLA takes this path")
def test_chunks_preserve_values_and_gradients(monkeypatch):
    x, layer = random_normal(4, 6, 5, 2), layers.ShearletMRD(1, 4)
    expected = layer(x), compute_gradients(layer, x)
    monkeypatch.setattr(chunks, "is_xla_on_cpu", lambda x: True)
    monkeypatch.setattr(chunks, "_VALUES_PER_CORE", 0)
    with mock.patch.object(keras.ops, "map", wraps=keras.ops.map) as map_spy:
        assert_close((layer(x), compute_gradients(layer, x)), expected)
    assert map_spy.called


def test_int8_cropped_shearlets_are_accurate_on_real_images():
    tiles = load_dataset("sample").test.images[:4].reshape(2, 2, 28, 28)
    x = np.pad(tiles.swapaxes(1, 2).reshape(56, 56), 4)[None, ..., None] / np.float32(255)
    assert len(select_filters(ShearletBank(), 64, 64, Target.INT8).support[0]) == 20
    layer = build_randomized(layers.ShearletConv2D(4, 5, 3), x)
    expected = compute_layer_output(layer, compute_shearlets(x), {})
    with use_target(Target.INT8):
        error = to_numpy(layer(x)) - expected
    assert 0 < error.std() < 0.03 * expected.std(axis=(1, 2)).mean()


def test_large_fused_response_matches_numpy(monkeypatch):
    monkeypatch.setattr("coshkeras.ops.shearlets._MAX_BASIS_RESPONSE_SIZE", 0)
    x = random_normal(2, 12, 11, 2)
    layer = build_randomized(layers.ShearletConv2D(2, (3, 2), **DILATED), x)
    assert_close(layer(x), compute_layer_output(layer, compute_shearlets(x), DILATED))
