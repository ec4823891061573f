"""One contract for every layer, on every backend."""

import inspect
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import pytest
from support import assert_close, compute_gradients, random_normal, to_numpy

from coshkeras import layers
from coshkeras.ops.dispatch import Target, use_target

pytestmark = pytest.mark.every_backend


class Case(NamedTuple):
    layer_class: type
    arguments: dict
    shape: tuple | list
    parameters: int = 0

    def make_layer(self, **extra):
        return self.layer_class(**self.arguments, **extra)

    def map_inputs(self, make_input):
        return (
            [make_input(*s) for s in self.shape]
            if isinstance(self.shape, list)
            else make_input(*self.shape)
        )

    def make_data(self):
        return self.map_inputs(lambda *shape: random_normal(4, *shape))

    def make_model(self):
        inputs = self.map_inputs(lambda *shape: keras.Input(shape))
        return keras.Model(inputs, self.make_layer()(inputs))


REGULARIZED = {"kernel_regularizer": "l2", "bias_constraint": "non_neg"}
SMALL = {"filters": 2, "kernel_size": 2}
RIDGES = {"feature": "ridges", "return_orientations": True}
CASES = [
    Case(layers.AreaResizing, {"height": 3, "width": 4}, (7, 9, 2)),
    Case(layers.CoShRem, {"scales_per_octave": 1, "shear_level": 2}, (9, 12, 2)),
    Case(
        layers.CoShRem, {"activation": "modulus", "pool_size": 2, "complex_images": True}, (9, 8, 2)
    ),
    Case(layers.ShearletStem, {"strides": 3}, (9, 8, 2)),
    Case(layers.CompactShearlets, {"kernel_size": 6, "ceiling": 8}, (9, 8, 2)),
    Case(layers.ComplexActivation, {"activation": "phase"}, (3, 4)),
    Case(layers.ComplexBatchNormalization, {}, (3, 4), 20),
    Case(layers.ComplexConcatenate, {}, [(3, 2), (3, 4)]),
    Case(layers.ComplexConv1D, {"filters": 2, "kernel_size": 3, "padding": "causal"}, (5, 4), 28),
    Case(layers.ComplexConv2DTranspose, {**SMALL, "strides": (2, 1)}, (3, 2, 4), 36),
    Case(layers.ComplexConv3D, {**SMALL, "groups": 2}, (3, 2, 4, 4), 36),
    Case(layers.ComplexLayerNormalization, {"axis": (1, 2)}, (3, 4), 10),
    Case(layers.ComplexMaxPooling1D, {"pool_size": 3, "strides": 1}, (4, 4)),
    Case(layers.ComplexMaxPooling2D, {"padding": "same"}, (3, 4, 2)),
    Case(layers.ComplexMaxPooling3D, {"pool_size": (2, 1, 1)}, (2, 2, 3, 2)),
    Case(layers.ComplexConv2D, {"filters": 3, "kernel_size": 3, "strides": 2}, (7, 8, 4), 114),
    Case(layers.ComplexDense, {"units": 3, "activation": "cardioid", **REGULARIZED}, (2, 8), 30),
    Case(layers.ComplexDropout, {"rate": 0.25}, (6,)),
    Case(layers.ComplexFlatten, {"channel_major": True}, (2, 3, 4)),
    Case(layers.DCFConv, {"filters": 4, "kernel_size": 3, "padding": "same"}, (6, 7, 3), 40),
    Case(layers.DCFConv, {"filters": 20, "kernel_size": 5, "complex_valued": True}, (7, 6, 2), 160),
    Case(layers.HaarMRD, {}, (9, 6, 2)),
    Case(layers.ImageScaling, {"mean": 0.5, "deviation": 2}, (4, 5, 3)),
    Case(
        layers.InverseWaveletMRD, {"image_size": (5, 7), "wavelet": "db2"}, [(4, 5, 1), (4, 5, 3)]
    ),
    Case(layers.InverseShearletMRD, {}, [(4, 5, 2), (4, 5, 8)]),
    Case(layers.MicroWav, {"units": 5, **REGULARIZED}, (2, 3, 6), 195),
    Case(layers.ModReLU, {}, (6,), 3),
    Case(layers.OpponentColours, {}, (5, 6, 3)),
    Case(layers.PhaseCongruency, {"shear_level": 2, "noise_threshold": 0.1}, (9, 8, 2)),
    Case(layers.PhaseCongruency, {"wavelet_support": 8, "shear_level": 2, **RIDGES}, (4, 5, 1)),
    Case(layers.ShearletConv2D, {"filters": 2, "kernel_size": 3, "alpha": 0.8}, (9, 8, 2), 1444),
    Case(layers.ShearletConv2D, {"filters": 2, "kernel_size": 3, "num_bases": 3}, (8, 8, 1), 244),
    Case(layers.ShearletMRD, {"orientations": 4}, (5, 6, 2)),
    Case(layers.RealToComplex, {}, (2, 3)),
    Case(layers.RootEnergy, {}, (3, 4, 6)),
    Case(layers.SoftRoot, {"knee": 0.1}, (3, 4)),
    Case(layers.TTDense, {"units": 6, "rank": 2, **REGULARIZED}, (12,), 40),
    Case(
        layers.TTDense, {"units": 8, "input_modes": (2, 3, 2), "complex_valued": True}, (24,), 272
    ),
    Case(layers.WavPool3D, {"pool_size": 2, "strides": 1}, [(3, 2), (3, 4), (3, 5)]),
    Case(layers.WaveletMRD, {"wavelet": "bior2.2", "mode": "periodization"}, (11, 21, 1)),
]
parametrize_case = pytest.mark.parametrize(
    "case", CASES, ids=lambda case: case.layer_class.__name__
)


def test_every_layer_has_a_case():
    assert {case.layer_class.__name__ for case in CASES} == set(layers.__all__)


@parametrize_case
def test_signature_lists_every_config_key(case):
    base_keys = {*keras.layers.Layer().get_config(), "data_format"}
    parameters = set(inspect.signature(case.layer_class.__init__).parameters)
    assert set(case.make_layer().get_config()) <= parameters | base_keys


@parametrize_case
def test_output_shapes_and_parameter_count_match_and_model_reloads(case, tmp_path):
    model = case.make_model()
    outputs = model.predict_on_batch(case.make_data())
    symbolic = [(4, *output.shape[1:]) for output in model.outputs]
    assert [output.shape for output in keras.tree.flatten(outputs)] == symbolic
    assert_close(model(case.make_data()), outputs)
    assert model.count_params() == case.parameters

    model.save(tmp_path / "model.keras")
    reloaded = keras.models.load_model(tmp_path / "model.keras")
    assert_close(reloaded(case.make_data()), outputs)
    assert len(reloaded.losses) == len(model.losses)


@parametrize_case
def test_gradients_are_finite_and_not_zero(case):
    input_gradients, weight_gradients = compute_gradients(
        case.make_model(), case.make_data(), training=True
    )
    for gradient in [*input_gradients, *weight_gradients]:
        assert np.isfinite(gradient).all()
        assert gradient.any()


@parametrize_case
def test_compiled_step_trains_in_mixed_precision(case):
    keras.config.set_dtype_policy("mixed_bfloat16")
    inner = case.make_model()
    flat = [keras.layers.Flatten()(output) for output in inner.outputs]
    model = keras.Model(inner.input, keras.layers.Dense(1)(keras.ops.concatenate(flat, 1)))
    before = model.get_weights()
    model.compile("sgd", "mse", jit_compile=keras.backend.backend() != "torch")
    assert np.isfinite(model.train_on_batch(case.make_data(), random_normal(4, 1)))
    for old, weight in zip(before, model.weights, strict=True):
        assert weight.constraint or (old != to_numpy(weight)).any()


@parametrize_case
@pytest.mark.parametrize("policy", ["mixed_float16", "float64"])
def test_outputs_follow_the_policy(case, policy):
    if policy == "float64" and keras.backend.backend() != "tensorflow":
        pytest.skip("Keras's own ops compute in float64 only on TensorFlow")
    exact, other = case.make_layer(), case.make_layer(dtype=policy)
    expected = exact(case.make_data())
    other(case.make_data())
    other.set_weights(exact.get_weights())
    outputs = keras.tree.flatten(other(case.make_data()))
    assert {to_numpy(output).dtype.name for output in outputs} == {other.compute_dtype}
    assert_close(outputs, expected, 1e-5 if policy == "float64" else 1e-2)


@parametrize_case
def test_zero_input_gives_finite_values_and_gradients(case):
    zeros, model = keras.tree.map_structure(np.zeros_like, case.make_data()), case.make_model()
    results = model(zeros), compute_gradients(model, zeros, training=True)
    assert all(np.isfinite(to_numpy(result)).all() for result in keras.tree.flatten(results))


@parametrize_case
def test_works_inside_sequential(case):
    layer = case.make_layer()
    if isinstance(case.shape, list):
        inputs = case.map_inputs(lambda *shape: keras.Input(shape))
        layer = keras.Model(inputs, layer(inputs))
    assert_close(keras.Sequential([layer])(case.make_data()), layer(case.make_data()))


@parametrize_case
def test_numpy_complex_input_raises(case):
    data = keras.tree.map_structure(lambda x: x.astype("complex64"), case.make_data())
    with pytest.raises(TypeError, match="from_complex"):
        case.make_layer()(data)


@parametrize_case
def test_integer_input_is_cast_to_float(case):
    integers = keras.tree.map_structure(lambda x: (50 * abs(x)).astype("uint8"), case.make_data())
    layer = case.make_layer()
    assert_close(layer(integers), layer(keras.tree.map_structure(np.float32, integers)))


@parametrize_case
def test_int8_export_transposes_at_most_four_axes(case, monkeypatch):
    """CMSIS-NN skips a TRANSPOSE of a higher rank, and reports no error."""
    spies = {
        name: mock.Mock(wraps=getattr(keras.ops, name))
        for name in ("transpose", "swapaxes", "moveaxis")
    }
    layer = case.make_layer()
    expected = layer(case.make_data())
    for name, spy in spies.items():
        monkeypatch.setattr(keras.ops, name, spy)
    with use_target(Target.INT8):
        assert_close(layer(case.make_data()), expected, 0.02)
    assert all(len(call.args[0].shape) <= 4 for spy in spies.values() for call in spy.mock_calls)
