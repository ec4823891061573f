"""The contract of every builder, and the published networks' sizes and outputs."""

import math

import keras
import numpy as np
import pytest
from support import (
    FASHION_MNIST,
    MODELS,
    assert_close,
    compute_gradients,
    load_reference,
    make_stripes,
    needs_fashion_mnist,
    random_normal,
    run_python,
    to_numpy,
)

from coshkeras import layers, zoo
from coshkeras.data import load_dataset
from coshkeras.training import evaluate

for_every_model = pytest.mark.parametrize("name", MODELS)


def make_images(*shape):
    return np.random.default_rng(0).integers(200, size=shape, dtype="uint8")


def count_trainable(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


@pytest.mark.parametrize(
    ("name", "size", "arguments", "parameters"),
    [
        ("coshnet", 28, {}, 1_366_390),
        ("tiny_coshnet", 28, {}, 49_990),
        ("coshnet", 28, {"dcf": True}, 1_273_990),
        ("coshnet", 28, {"tensor_train": True}, 142_390),
        ("wavpool", 28, {"hidden_size": 264, "pool_size": 3, "pool_strides": 3}, 182_192),
        ("wavpool", 28, {"pool_strides": 2}, 186_722),
        ("wavpool", 32, {"hidden_size": 264, "pool_size": 3, "pool_strides": 3}, 235_964),
        ("wavpool", 32, {"hidden_size": 224, "pool_strides": 2}, 201_672),
        ("mlp", 28, {}, 209_890),
        ("cnn", 28, {}, 6_806),
    ],
)
def test_parameter_counts_match_the_papers(name, size, arguments, parameters):
    assert (
        count_trainable(zoo.build_model(name, input_shape=(size, size, 1), **arguments))
        == parameters
    )


@pytest.mark.every_backend
@for_every_model
def test_trains_saves_and_reloads(name, tmp_path):
    model, split = zoo.build_model(name, input_shape=(13, 17, 3), classes=3), make_stripes(12)
    images = make_images(12, 13, 17, 3)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    losses = model.fit(images, split.labels, batch_size=12, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]

    model.class_names = ["猫", "=1+1", "007"]
    model.save(tmp_path / "model.keras")
    reloaded = keras.models.load_model(tmp_path / "model.keras")
    assert_close(reloaded(images), model(images))
    assert list(reloaded.class_names) == ["猫", "=1+1", "007"]
    arguments = {"input_shape": (13, 17, 3), "weights": tmp_path / "model.keras"}
    assert_close(zoo.build_model(name, classes=3, **arguments)(images), model(images))
    features = zoo.build_model(name, include_top=False, **arguments)
    assert_close(
        features(images),
        keras.Model(model.input, model.get_layer(features.layers[-1].name).output)(images),
    )


@for_every_model
def test_an_h5_file_loads(name, tmp_path):
    model, images = (
        zoo.build_model(name, input_shape=(28, 28, 1), classes=2),
        make_images(2, 28, 28, 1),
    )
    model.class_names = ["a", "b"]
    model.compile("adam", "sparse_categorical_crossentropy")
    model.save(tmp_path / "model.h5")
    reloaded = keras.models.load_model(tmp_path / "model.h5")
    assert_close(reloaded(images), model(images))
    assert list(reloaded.class_names) == ["a", "b"]


@for_every_model
def test_builders_accept_the_keras_applications_arguments(name):
    images, shape = make_images(2, 32, 36, 3), (32, 36, 3)
    classifier = zoo.build_model(name, input_shape=shape, name="mine")
    assert classifier.name == "mine"

    def build_backbone(**arguments):
        model = zoo.build_model(name, include_top=False, **arguments)
        for layer in model.layers:
            if layer.weights:
                layer.set_weights(classifier.get_layer(layer.name).get_weights())
        return model

    vector = build_backbone(input_shape=shape)(images)
    inverted = build_backbone(input_tensor=keras.layers.Rescaling(-1, 255)(keras.Input(shape)))
    assert len(vector.shape) == 2
    assert_close(inverted(255 - images), vector)
    if name in ("mlp", "wavpool"):
        for pooling in ("maps", "avg", "max"):
            with pytest.raises(ValueError, match="no feature maps"):
                build_backbone(input_shape=shape, pooling=pooling)
        return
    maps = to_numpy(keras.Model(classifier.input, zoo.feature_maps(classifier))(images))
    for pooling, expected in {
        "maps": maps,
        "avg": maps.mean((1, 2)),
        "max": maps.max((1, 2)),
    }.items():
        assert_close(build_backbone(input_shape=shape, pooling=pooling)(images), expected)


def test_preset_loads_when_input_tensor_has_weights():
    input_layer, images = (
        keras.layers.Conv2D(1, 1, kernel_initializer="ones"),
        make_images(2, 28, 28, 1),
    )
    model = zoo.shearnet(weights="mnist", input_tensor=input_layer(keras.Input((28, 28, 1))))
    assert_close(model(images), zoo.shearnet(weights="mnist")(images))


@pytest.mark.every_backend
def test_complex_images_raise():
    model, images = zoo.mlp((8, 8, 1), 3), np.ones((2, 8, 8, 1), "complex64")
    model.compile("sgd", "sparse_categorical_crossentropy")
    for call in (model, model.predict, model.predict_on_batch, lambda x: model.fit(x, np.zeros(2))):
        with pytest.raises(TypeError, match="from_complex"):
            call(images)


@pytest.mark.parametrize("value_range", ["auto", "peak", (0, 100)])
def test_load_weights_restores_value_range(value_range, tmp_path):
    model, other, images = zoo.mlp(value_range=value_range), zoo.mlp(), make_images(2, 28, 28, 1)
    model.save_weights(tmp_path / "m.weights.h5")
    other.predict_on_batch(images)
    other.load_weights(tmp_path / "m.weights.h5")
    assert_close(other.predict_on_batch(images), model(images))
    assert other.arguments["value_range"] == model.get_layer("scaling").value_range


@for_every_model
def test_unadapted_model_accepts_every_bit_depth(name):
    model, images = zoo.build_model(name, input_shape=(28, 28, 1)), make_images(2, 28, 28, 1)
    expected = model(images)
    for scaled in (images / 255, images.astype("uint16") * 257, images[..., 0]):
        assert_close(model(scaled), expected)
    assert np.isfinite(to_numpy(model(0 * images))).all()
    assert not np.allclose(to_numpy(model(images // 4)), to_numpy(expected), atol=1e-6, rtol=0)


def test_16_bit_pixels_do_not_overflow_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model, images = zoo.tiny_coshnet(), make_images(2, 28, 28, 1)
    assert_close(model(images.astype("uint16") * 257), model(images), 1e-3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (28, 28, 1)) for name in MODELS),
        *(("wavpool", shape) for shape in [(32, 32, 1), (2, 2, 1), (7, 45, 3), (130, 129, 1)]),
    ],
)
def test_every_weight_has_a_nonzero_gradient(name, shape):
    model = zoo.build_model(name, input_shape=shape)
    _, weight_gradients = compute_gradients(model, abs(random_normal(8, *shape)))
    for weight, gradient in zip(model.trainable_weights, weight_gradients, strict=True):
        # MicroWav keeps its three orientations in one weight.
        slices = gradient if weight.path.startswith("level") else [gradient]
        assert all(part.any() for part in slices), weight.path


@pytest.mark.parametrize("name", ["coshnet", "tiny_coshnet"])
@pytest.mark.parametrize(
    ("shape", "max_size"), [((256, 256, 3), 64), ((45, 33, 1), 64), ((9, 300, 1), None)]
)
def test_dense_input_size_is_independent_of_image_size(name, shape, max_size):
    model = zoo.build_model(name, input_shape=shape, classes=37, max_size=max_size)
    assert model.get_layer("dense").input.shape == (None, 2500)
    assert tuple(model(make_images(2, *shape)).shape) == (2, 37)


@pytest.mark.parametrize("tiny", [False, True])
def test_the_fused_model_equals_the_composed_layers(tiny):
    # In float32, rounding flips a few of the million ReLUs, and their gradients with them.
    keras.config.set_dtype_policy("float64")
    model = zoo.build_model("tiny_coshnet" if tiny else "coshnet", classifier_activation=None)
    x = layers.CoShRem()(model.get_layer("padding").output)
    for filters, name in ((30, "conv1"), (50, "conv2")):
        conv = layers.DCFConv(filters, 5, 3, True) if tiny else layers.ComplexConv2D(filters, 5)
        x = keras.layers.AveragePooling2D(2)(keras.layers.ReLU()(conv(x)))
        conv.set_weights(model.get_layer(name).get_weights())
    for name in ("flatten", "dense", "top_complex", "top"):
        x = model.get_layer(name)(x)
    composed, images = keras.Model(model.input, x), make_images(16, 28, 28, 1).astype("float32")
    assert_close(model(images), composed(images), 1e-9)
    assert_close(compute_gradients(model, images)[1], compute_gradients(composed, images)[1], 1e-9)


def load_reference_wavpool():
    stored = load_reference("wavpool_fashion_mnist.npz")
    model = zoo.wavpool(pool_strides=2, classifier_activation=None, value_range=(0, 255))
    for level in (1, 2, 3, 4):
        model.get_layer(f"level{level}").set_weights(
            [
                np.stack([stored[f"level{level}_{band}_{kind}"] for band in ("cH", "cV", "cD")])
                for kind in ("kernel", "bias")
            ]
        )
    model.get_layer("top").set_weights([stored["head_kernel"], stored["head_bias"]])
    return model, stored


@pytest.mark.every_backend
def test_wavpool_matches_the_reference_logits():
    model, stored = load_reference_wavpool()
    np.testing.assert_allclose(
        to_numpy(model(stored["images"])), stored["logits"], rtol=0, atol=1e-4
    )


@needs_fashion_mnist
def test_wavpool_matches_the_reference_accuracy():
    assert (
        evaluate(load_reference_wavpool()[0], load_dataset(FASHION_MNIST).test).accuracy == 0.8523
    )


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_loads_in_a_fresh_process_on_another_backend(backend, tmp_path):
    images, names = make_images(3, 28, 28, 1), ["tiny_coshnet", "wavpool"]
    np.save(tmp_path / "images.npy", images)
    models = [zoo.build_model(name) for name in names]
    for model in models:
        model.compile("adam", "sparse_categorical_crossentropy")
        model.save(tmp_path / f"{model.name}.keras")
    script = f"""
import coshkeras, keras, numpy as np
for name in {names}:
    model = keras.models.load_model(name + ".keras")
    assert model.jit_compile == {backend == "jax"}
    np.save(name, model.predict(np.load("images.npy"), verbose=0))
"""
    run_python("-c", script, cwd=tmp_path, KERAS_BACKEND=backend)
    for model in models:
        assert_close(np.load(tmp_path / f"{model.name}.npy"), model(images))


def test_batch_size_equal_to_a_tensor_train_mode_runs_without_xla():
    model, images = zoo.tiny_coshnet(), make_images(100, 28, 28, 1)
    model.compile(jit_compile=False)
    assert_close(model.predict(images, 100, verbose=0), model(images))


def test_new_classes_keep_the_features_and_replace_the_head():
    model = zoo.tiny_coshnet()
    model.class_names = list("abcdefghij")
    images, renamed = make_images(2, 28, 28, 1), zoo.with_classes(model, ["x", "y"])
    assert renamed.output_shape == (None, 2)
    assert_close(renamed.get_layer("dense").get_weights(), model.get_layer("dense").get_weights())
    assert_close(zoo.with_classes(model, model.class_names)(images), model(images))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zoo.build_model("resnet"), "'tiny_coshnet'"),
        (lambda: zoo.mlp(weights="imagenet"), "a file or a preset"),
        (lambda: zoo.coshnet((None, None, 1)), "all known"),
        (lambda: zoo.wavpool(classes=0), "`classes`"),
        (lambda: zoo.mlp(hidden_size=10**9), "at most 65,536"),
        (lambda: zoo.shearnet(filters=(8, 60_000, 8)), "at most 4,096"),
        (lambda: zoo.small_cnn(dropout=1.0), "`dropout`"),
        (lambda: zoo.coshnet(dcf="no"), "`dcf`"),
        (lambda: zoo.mlp(value_range="full"), "`value_range`"),
        (lambda: zoo.cnn(pooling="avg"), "include_top=False"),
        (lambda: zoo.cnn((9, 9, 1), input_tensor=keras.Input((8, 8, 1))), "`input_tensor`"),
        (lambda: zoo.load_model("missing.keras"), "no model at"),
        (lambda: zoo.load_model(__file__), "Cannot read"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
