"""Integer files, fed raw pixels in the real LiteRT."""

import sys

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import MODELS, to_numpy

from coshkeras import layers, zoo
from coshkeras.data import load_dataset
from coshkeras.export import export, load_exported
from coshkeras.export.flatbuffer import read_graph
from coshkeras.export.quantization.rounding import round_kernel, search_parameters

DATA = load_dataset("sample")
INTEGER_FORMATS = ["litert", "micro"] if sys.platform == "linux" else ["litert"]
keras_layers = keras.layers


def make_photos(count, size=(21, 35)):
    """Return colour images with a natural spectrum: one garment per channel, at random gains."""
    grey = load_dataset("sample", image_size=size).train.images[: 3 * count, ..., 0]
    gains = np.random.default_rng(0).uniform(0.3, 1, (count, 1, 1, 1))
    return (np.moveaxis(grey.reshape(count, 3, *size), 1, 3) * gains).astype("uint8")


def export_int8(model, images, path):
    export(model, path, int8=True, calibration_images=images, check_images=images[:2])
    return load_exported(path)


def compute_relative_error(actual, expected):
    """Normalize by the variation between images, so that constant outputs score at least 1."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def measure_export_error(model, images, tmp_path):
    """Return the error on the last quarter of `images`, after calibrating on the others."""
    calibration, test = np.split(images, [3 * len(images) // 4])
    return compute_relative_error(
        export_int8(model, calibration, tmp_path / "file")(test), to_numpy(model(test))
    )


@pytest.mark.parametrize("name", MODELS)
def test_every_model_quantizes_to_integer_ops(name, tmp_path):
    images = make_photos(80)
    model = zoo.build_model(name, input_shape=images.shape[1:], classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras_layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    assert measure_export_error(model, images, tmp_path) < 0.13
    interpreter = Interpreter(str(tmp_path / "file"))
    assert np.float32 not in [tensor["dtype"] for tensor in interpreter.get_tensor_details()]
    (details,) = interpreter.get_input_details()
    assert (details["dtype"], details["quantization"]) == (np.uint8, (1, 0))


@pytest.mark.parametrize(
    ("value_range", "convert_images"),
    [
        ((0, 255), lambda x: x),
        ((0, 1), lambda x: x / np.float32(255)),
        ("auto", lambda x: x / np.float32(255)),
        ("auto", lambda x: x.astype("uint16") * 257),
        ("peak", lambda x: x),
    ],
)
def test_the_input_is_raw_pixels_though_the_images_are_dim(value_range, convert_images, tmp_path):
    dim = DATA.train.images[:60] // 4
    model = zoo.mlp(value_range=value_range, classifier_activation=None, hidden_size=32)
    run = export_int8(model, convert_images(dim), tmp_path / "file").run
    assert compute_relative_error(run(dim), to_numpy(model(convert_images(dim)))) < 0.05


def test_peak_scaling_holds_at_every_brightness(tmp_path):
    model = keras.Sequential([keras.Input((1, 2, 1)), layers.ImageScaling("peak")])
    images = np.stack([np.arange(256) // 3, np.arange(256)], 1).reshape(-1, 1, 2, 1).astype("uint8")
    run = export_int8(model, images[250:], tmp_path / "file")
    np.testing.assert_allclose(run(images), to_numpy(model(images)), atol=0.005)


def test_small_features_keep_precision_through_a_concatenation(tmp_path):
    images = keras.Input((21, 35, 3))
    x = keras_layers.AveragePooling2D(2)(images)
    norm = keras_layers.BatchNormalization(momentum=0.0, epsilon=1e-12)
    model = keras.Model(
        images, norm(keras_layers.Concatenate()([x * 0.001, keras_layers.Conv2D(2, 1)(x)]))
    )
    model(make_photos(40), training=True)
    assert measure_export_error(model, make_photos(40), tmp_path) < 0.03


@pytest.mark.parametrize(("padding", "depthwise_count"), [("valid", 0), ("same", 1)])
def test_a_batch_norm_folds_into_the_next_unpadded_convolution(padding, depthwise_count, tmp_path):
    first, norm = (
        keras_layers.Conv2D(4, 3, activation="relu6"),
        keras_layers.BatchNormalization(momentum=0.0),
    )
    stem = [keras.Input((21, 35, 3)), keras_layers.Rescaling(1 / 255), first, norm]
    model = keras.Sequential([*stem, keras_layers.Conv2D(3, 3, padding=padding)])
    model(make_photos(40), training=True)
    assert measure_export_error(model, make_photos(40), tmp_path) < 0.05
    opcodes = [op.opcode for op in read_graph((tmp_path / "file").read_bytes()).ops]
    assert opcodes.count("DEPTHWISE_CONV_2D") == depthwise_count


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_spatial_mean_becomes_an_average_pool(keepdims, tmp_path):
    stem = [keras.Input((21, 35, 3)), keras_layers.Conv2D(4, 3, activation="relu")]
    pool = keras_layers.GlobalAveragePooling2D(keepdims=keepdims)
    model = keras.Sequential(
        [*stem, pool, keras_layers.Dense(3, "relu"), keras_layers.Reshape((1, 3))]
    )
    assert measure_export_error(model, make_photos(40), tmp_path) < 0.1
    opcodes = {op.opcode for op in read_graph((tmp_path / "file").read_bytes()).ops}
    assert opcodes & {"MEAN", "AVERAGE_POOL_2D"} == {"AVERAGE_POOL_2D"}


def test_a_small_channel_keeps_precision_between_two_kernels(tmp_path):
    first, second = keras_layers.Conv2D(2, 1, activation="relu"), keras_layers.DepthwiseConv2D(1)
    model = keras.Sequential([keras.Input((21, 35, 3)), first, keras_layers.MaxPooling2D(), second])
    first.kernel.assign(np.reshape([[1, 0], [0, 0.05], [0, 0]], (1, 1, 3, 2)))
    second.kernel.assign(np.reshape([1, 20.0], (1, 1, 2, 1)))
    assert measure_export_error(model, make_photos(40), tmp_path) < 0.02


@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [layers.SoftRoot(), keras_layers.Conv2D(4, 3, activation="gelu")],
        lambda: [keras_layers.Conv2D(6, 3, 2, "same", groups=3), keras_layers.Activation("silu")],
        lambda: [
            keras_layers.DepthwiseConv2D(3, depth_multiplier=2),
            keras_layers.LayerNormalization(),
        ],
        lambda: [keras_layers.Conv2D(4, 3, dilation_rate=2), layers.ComplexActivation("modulus")],
        lambda: [
            keras_layers.Conv2D(4, 1, activation="tanh"),
            keras_layers.GlobalMaxPooling2D(keepdims=True),
        ],
    ],
)
def test_other_layers_quantize_accurately(make_layers, tmp_path):
    model = keras.Sequential(
        [keras.Input((21, 35, 3)), keras_layers.Rescaling(1 / 255), *make_layers()]
    )
    assert measure_export_error(model, make_photos(40), tmp_path) < 0.08


@pytest.mark.parametrize(
    ("options", "border"),
    [({}, "symmetric"), ({"strides": (3, 2)}, "reflect"), ({"dilation_rate": (2, 1)}, None)],
)
def test_a_tall_kernel_on_one_channel_reads_its_rows_as_channels(options, border, tmp_path):
    images = keras.Input((21, 35, 1))
    x = keras_layers.Rescaling(1 / 255)(images)
    x = keras.ops.pad(x, ((0, 0), (3, 1), (2, 4), (0, 0)), border) if border else x
    model = keras.Model(images, keras_layers.Conv2D(4, (7, 3), **options)(x))
    assert measure_export_error(model, make_photos(40)[..., :1], tmp_path) < 0.03
    ops = read_graph((tmp_path / "file").read_bytes()).ops
    assert [op.inputs[1].shape for op in ops if op.has_kernel] == [(4, 1, 3, 7)]
    assert "MIRROR_PAD" not in {op.opcode for op in ops}


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("max_tie_fraction", [0.05, 1], ids=["16 bits", "8 bits"])
def test_a_low_confidence_model_keeps_its_predictions(
    format, max_tie_fraction, tmp_path, monkeypatch
):
    """Its probabilities differ by less than the 1/256 that an integer softmax resolves."""
    monkeypatch.setattr("coshkeras.export.quantization.softmax._MAX_TIE_FRACTION", max_tie_fraction)
    model, images = zoo.mlp(classes=40, hidden_size=32), DATA.train.images[:100]
    model.layers[-1].kernel.assign(0.3 * model.layers[-1].kernel)
    report = export(model, tmp_path / "m.tflite", format, int8=True, calibration_images=images)
    assert report.agreement > 0.9
    assert report.max_error < 0.01


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_large_logits_keep_their_small_differences(format, tmp_path):
    model, images = zoo.mlp(hidden_size=32), DATA.train.images[:100]
    model.layers[-1].bias.assign(model.layers[-1].bias + 300)  # In eight bits, a step of over 1.
    report = export(model, tmp_path / "m.tflite", format, int8=True, calibration_images=images)
    assert report.agreement > 0.9
    assert report.max_error < 0.03


def test_an_op_with_no_integer_form_is_named(tmp_path):
    model = keras.Sequential([keras.Input((21, 35, 3)), keras_layers.Conv2DTranspose(2, 3, 2)])
    with pytest.raises(ValueError, match="TRANSPOSE_CONV"):
        export_int8(model, make_photos(4), tmp_path / "file")


@pytest.mark.parametrize("labelled", [True, False])
def test_a_significant_accuracy_loss_is_rejected(labelled, tmp_path):
    model, test = zoo.wavpool(weights="fashion_mnist"), DATA.test
    low_contrast = np.full((4, 28, 28, 1), 250, "uint8")
    low_contrast[:, 0, 0] = 255
    arguments = {"check_images": test.images, "check_labels": test.labels if labelled else None}
    with pytest.raises(ValueError, match="points of accuracy on 1,000 images"):
        export(model, tmp_path / "file", int8=True, calibration_images=low_contrast, **arguments)
    assert not list(tmp_path.iterdir())


def test_standardized_images_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="negative"):
        export_int8(zoo.mlp(), DATA.train.images[:9] / 128 - 1, tmp_path / "file")


def test_rounding_with_feedback_beats_rounding_each_weight():
    patches = DATA.train.images[:, 10:16, 10:16].reshape(-1, 36) / np.float32(255)
    weights = np.random.default_rng(0).uniform(-100, 100, (50, 36))
    rounded = round_kernel(weights, patches[:1000])
    assert (rounded == rounded.round()).all()
    feedback_errors, nearest_errors = (
        patches[1000:] @ (kernel - weights).T for kernel in (rounded, weights.round())
    )
    assert feedback_errors.std(axis=0).mean() < 0.7 * nearest_errors.std(axis=0).mean()


def test_a_downstream_root_reduces_the_scale():
    samples = np.random.default_rng(0).lognormal(size=50_000)
    linear_scale, root_scale = (
        search_parameters(samples, 0, samples.max(), f)[0] for f in (np.asarray, np.sqrt)
    )
    assert root_scale < linear_scale <= samples.max() / 254
