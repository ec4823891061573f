"""Invalid arguments raise errors that name the cause, and identifiers work on every layer."""

import keras
import pytest
from support import assert_close, random_normal

from coshkeras import layers, zoo


def convert_convolution(kernel_size, **arguments):
    conv = keras.layers.Conv2D(2, kernel_size, **arguments)
    conv.build((None, 8, 8, 8))
    return layers.DCFConv.from_conv(conv)


IMAGE_LAYERS = [
    layers.CoShRem,
    layers.HaarMRD,
    layers.ShearletMRD,
    lambda: layers.ShearletConv2D(2, 3),
    lambda: layers.WaveletMRD("db2"),
    lambda: layers.MicroWav(2),
    lambda: layers.AreaResizing(2, 2),
]


@pytest.mark.parametrize(
    "layer",
    [
        layers.ComplexDense(2),
        layers.ComplexConv2D(2, 1),
        layers.DCFConv(2, 3, complex_valued=True),
        layers.TTDense(2, complex_valued=True),
        layers.ComplexConv2DTranspose(2, 1),
        layers.CoShRem(complex_images=True),
        layers.ShearletConv2D(2, 3, complex_images=True),
        layers.ComplexMaxPooling2D(),
        layers.ComplexLayerNormalization(),
        lambda x: layers.ComplexConcatenate()([x, x]),
        layers.ComplexFlatten(),
        layers.ComplexDropout(0.1),
        layers.ComplexBatchNormalization(),
        layers.ComplexActivation("zrelu"),
        layers.ModReLU(),
    ],
)
def test_odd_channel_count_error_describes_the_layout(layer):
    with pytest.raises(ValueError, match="all real parts, then all imaginary"):
        layer(random_normal(1, 4, 4, 3))


@pytest.mark.parametrize("make_layer", IMAGE_LAYERS)
def test_dynamic_image_size_raises(make_layer):
    with pytest.raises(ValueError, match="built for one size"):
        make_layer()(keras.Input((None, None, 3)))


@pytest.mark.parametrize("make_layer", [*IMAGE_LAYERS, lambda: layers.DCFConv(2, 3), zoo.small_cnn])
def test_global_channels_first_raises(make_layer):
    keras.config.set_image_data_format("channels_first")
    with pytest.raises(ValueError, match="channels_last"):
        make_layer()


def test_an_explicit_data_format_overrides_the_global_one():
    x, layer = random_normal(1, 8, 8, 2), layers.ComplexConv2D(2, 3, pool_size=2)
    expected = layer(x)
    keras.config.set_image_data_format("channels_first")
    copy = layers.ComplexConv2D.from_config(layer.get_config())
    copy.build(x.shape)
    copy.set_weights(layer.get_weights())
    assert_close(copy(x), expected)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda **names: layers.ComplexDense(2, **names),
        lambda **names: layers.TTDense(2, **names),
        lambda **names: layers.MicroWav(2, **names),
        lambda **names: layers.ComplexConv2D(2, 3, **names),
        lambda **names: layers.ComplexConv2DTranspose(2, 3, **names),
        lambda **names: layers.DCFConv(2, 3, **names),
        lambda **names: layers.ShearletConv2D(2, 3, **names),
    ],
)
@pytest.mark.parametrize(
    ("activation", "initializer"), [("gelu", "he_normal"), ("modulus", "complex_he")]
)
def test_the_same_names_work_on_every_layer(make_layer, activation, initializer):
    x, layer = (
        random_normal(1, 4, 4, 6),
        make_layer(activation=activation, kernel_initializer=initializer),
    )
    assert tuple(layer(x).shape) == layer.compute_output_shape(x.shape)
    config = layer.get_config()
    assert type(layer).from_config(config).get_config() == config


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: layers.ComplexDense(0), "`units` must be an integer of at least 1"),
        (lambda: layers.ComplexDense(2, "cardiod"), "cardioid"),
        (lambda: layers.ComplexDense(2, kernel_initializer="he"), "complex_he"),
        (lambda: layers.DCFConv(2, 4), "odd"),
        (lambda: layers.DCFConv(2, (3, 5)), "square"),
        (lambda: layers.DCFConv(2, 3, num_bases=10), "at most"),
        (lambda: layers.ComplexConv2D(2, 3, padding="causal"), "'valid', 'same'"),
        (lambda: layers.ComplexConv2D(2, 5)(random_normal(1, 4, 4, 2)), "too small"),
        (lambda: layers.ComplexConv1D(2, 3)(random_normal(1, 4, 4, 2)), "expected ndim=3"),
        (lambda: layers.ComplexConv3D(2, (3, 3)), "3 integers"),
        (lambda: layers.ComplexConv1D(3, 1, groups=2), "divide `filters`, 3"),
        (
            lambda: layers.ComplexConv1D(2, 1, groups=2)(random_normal(1, 4, 6)),
            "complex input channels, 3",
        ),
        (lambda: layers.ComplexConv2DTranspose(2, 3, 2, output_padding=2), "less than the strides"),
        (lambda: layers.ComplexMaxPooling2D(5)(random_normal(1, 4, 9, 2)), "too small"),
        (
            lambda: layers.ComplexConcatenate()([random_normal(1, 2, 2), random_normal(1, 3, 2)]),
            "matching",
        ),
        (lambda: layers.ComplexLayerNormalization(0)(random_normal(2, 4)), "other than the batch"),
        (
            lambda: layers.ComplexLayerNormalization()(random_normal(2, 5, 2)),
            "more than one complex",
        ),
        (lambda: layers.CoShRem(two_sided=True), "complex_images=True"),
        (lambda: layers.PhaseCongruency(feature="corners"), "'ridges'"),
        (lambda: layers.ShearletMRD(orientations=6), "4, 8, 16"),
        (lambda: layers.ShearletMRD(4)(random_normal(1, 8, 9, 1)), "at most 3"),
        (
            lambda: layers.InverseShearletMRD()(layers.HaarMRD()(random_normal(1, 8, 8, 1))),
            "the list",
        ),
        (lambda: layers.InverseShearletMRD()(random_normal(2, 8, 8, 1)), "the list"),
        (lambda: layers.CoShRem(alpha=2), "`alpha` must be a number from 0 to 1"),
        (lambda: layers.TTDense(6, output_modes=(2, 2)), "multiply to `units`, 6"),
        (
            lambda: layers.TTDense(6, input_modes=(5, 5))(random_normal(1, 50)),
            "width, 50.*product 25",
        ),
        (lambda: layers.TTDense.from_dense(keras.layers.Dense(2)), "built"),
        (lambda: layers.DCFConv.from_conv(keras.layers.Conv2D(2, 3)), "built Conv2D"),
        (lambda: convert_convolution(4), "odd"),
        (lambda: convert_convolution((3, 5)), "square"),
        (lambda: convert_convolution(3, data_format="channels_first"), "channels_last"),
        (lambda: layers.WaveletMRD("morl"), "'haar'"),
        (
            lambda: layers.InverseWaveletMRD(9)(layers.HaarMRD()(random_normal(1, 8, 8, 1))),
            "decompose",
        ),
        (lambda: layers.MicroWav(2)(random_normal(1, 2, 2, 4)), "3·C channels"),
        (lambda: layers.WavPool3D(2)(random_normal(1, 3, 4)), "list of MicroWav"),
        (lambda: layers.ImageScaling((1, 0)), "value_range"),
        (lambda: layers.SoftRoot(0), "knee"),
    ],
)
def test_invalid_arguments_raise(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
