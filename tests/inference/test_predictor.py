"""Metadata, label mapping and input conversion, for zoo models and users' models alike."""

import json
import tracemalloc
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image
from support import assert_close, make_stripes, make_stripes_dataset, random_normal

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import Dataset, DataWarning, Split
from coshkeras.export import export
from coshkeras.inference.keras_predictor import select_detector_layers
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector, compute_statistics
from coshkeras.inference.predictor import as_predictor
from coshkeras.training import Recipe, evaluate, explain, predict, train, unfamiliar
from coshkeras.zoo.metadata import Calibration, ModelMetadata, StartingWeights

NUMBERS = [str(index) for index in range(12)]
# Image `index` has one white pixel, at that index.
LABELS = np.tile(np.arange(12, dtype="int32"), 2)
ONE_HOT = Split((255 * np.eye(12, dtype="uint8"))[LABELS].reshape(-1, 3, 4, 1), LABELS)


def build_one_hot_model(output_names, *input_layers):
    """Return a model without metadata, whose outputs detect the pixels `output_names`."""
    dense = keras.layers.Dense(12, "softmax")
    model = keras.Sequential([keras.Input((3, 4, 1)), *input_layers, keras.layers.Flatten(), dense])
    dense.set_weights([np.eye(12)[:, [*map(int, output_names)]] / 50, np.zeros(12)])
    return model


def test_metadata_of_a_users_model_is_saved(tmp_path):
    model = zoo.with_classes(build_one_hot_model(NUMBERS), NUMBERS)
    model.metadata = metadata = replace(
        model.metadata.record_dataset(make_stripes_dataset(12)),
        starting_weights=StartingWeights("a:b", "terms"),
        calibration=Calibration(2.0, 0.5, "folds", "a", 0.9),
    )
    model.save(tmp_path / "m.keras")
    assert zoo.load_model(tmp_path / "m.keras").metadata == metadata
    assert ModelMetadata.from_dict(json.loads(json.dumps(metadata.to_dict()))) == metadata
    assert metadata.preprocessing.shape == (8, 8, 1)
    assert metadata.preprocessing.value_range == (0, 255)


def test_fine_tuned_model_keeps_the_licence_terms_of_its_preset():
    model = zoo.with_classes(zoo.wavpool(weights="fashion_mnist"), ["a", "b"])
    assert model.metadata.starting_weights.name == "wavpool:fashion_mnist"
    assert "MIT" in model.metadata.starting_weights.license


def test_unnamed_outputs_in_numeric_order_are_not_reordered(recwarn):
    assert evaluate(build_one_hot_model(NUMBERS), ONE_HOT).accuracy == 1
    assert not [warning for warning in recwarn if "text order" in str(warning.message)]


def test_unnamed_outputs_in_text_order_are_matched_to_their_classes():
    model = build_one_hot_model(sorted(NUMBERS))
    with pytest.warns(DataWarning, match="text order"):
        assert evaluate(model, ONE_HOT).accuracy == 1
    with pytest.warns(DataWarning, match="text order"):
        labels = as_predictor(model).map_labels(ONE_HOT, NUMBERS)
    assert labels.tolist() == predict(model, ONE_HOT.images).argmax(axis=1).tolist()
    recipe = Recipe(epochs=1, learning_rate=1e-6)
    with pytest.warns(DataWarning, match="text order"):
        run = train(model, Dataset(ONE_HOT, ONE_HOT, NUMBERS), recipe)
    assert run.report.accuracy == 1


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [(["c", "a"], [2, 0]), (["0", "1", "2"], [0, 1]), (["a", "b", "x"], None), (["0", "1"], None)],
)
def test_map_labels_matches_names_or_else_indices(class_names, expected):
    predictor = as_predictor(zoo.with_classes(zoo.mlp((3, 4, 1), 3, hidden_size=2), "abc"))
    labels = predictor.map_labels(ONE_HOT.take(np.arange(2)), class_names)
    assert (labels if labels is None else labels.tolist()) == expected


def test_uint8_images_are_mapped_to_the_training_range_of_a_users_model():
    model = zoo.with_classes(build_one_hot_model(NUMBERS), NUMBERS)
    model.adapt(ONE_HOT.images / 255)
    assert_close(predict(model, ONE_HOT.images), model(ONE_HOT.images / 255))


def test_copy_keeps_the_statistics_of_a_nested_normalization():
    normalization = keras.layers.Normalization(axis=None)
    normalization.adapt(ONE_HOT.images)
    model = build_one_hot_model(NUMBERS, keras.layers.Pipeline([normalization]))
    images = ONE_HOT.images.astype("float32")
    assert_close(zoo.with_classes(model, NUMBERS)(images), model(images))


def test_detector_memory_does_not_grow_with_images_times_classes():
    images = (100 + 20 * random_normal(2000, 8, 8, 3)).astype("uint8")
    width = compute_statistics(images[:1].astype("float32"), 255).shape[1]
    mean, centres = np.zeros(width, "float32"), random_normal(500, width)
    detector = OutOfDistributionDetector(255, mean, np.eye(width, dtype="float32"), centres)
    tracemalloc.start()
    detector.score_images(images)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(images) * centres.nbytes / 5
    sample = images[:5].astype("float32")
    distances = np.linalg.norm(compute_statistics(sample, 255)[:, None] - centres, axis=2)
    assert_close(detector.compute_scores(sample), distances.min(axis=1))


@pytest.mark.filterwarnings("ignore:The model records no value range")
@pytest.mark.parametrize("white", [1, 255])
def test_files_are_scaled_for_a_model_without_metadata(white, tmp_path):
    model = build_one_hot_model(NUMBERS, keras.layers.Rescaling(255 / white))
    Image.fromarray(ONE_HOT.images[3, ..., 0]).save(tmp_path / "image.png")
    predictor = as_predictor(model)
    probabilities = predictor.probabilities(predictor.read_images([tmp_path / "image.png"]))
    assert_close(probabilities, model(ONE_HOT.images[3:4] * np.float32(white / 255)))


def test_16_bit_files_match_the_12_bit_arrays_that_trained_a_model(tmp_path):
    model, counts = zoo.mlp((3, 4, 1), 12, hidden_size=4), ONE_HOT.images.astype("uint16") * 16
    model.adapt(counts)
    Image.fromarray(counts[3, ..., 0]).save(tmp_path / "image.png")
    assert_close(as_predictor(model).read_images([tmp_path / "image.png"]), counts[3:4])


@pytest.mark.every_backend
@pytest.mark.parametrize("centre", [(5, 26), (16, 16), (22, 9)])
def test_activation_map_locates_a_defect_within_a_coarse_cell(centre):
    layers, ones = keras.layers, keras.initializers.Constant(0.001)
    model = keras.Sequential(
        [
            keras.Input((32, 32, 1)),
            layers.Conv2D(1, 1, kernel_initializer=ones),
            layers.AveragePooling2D(8),
            layers.GlobalAveragePooling2D(),
            layers.Dense(1, kernel_initializer="ones"),
        ]
    )
    image = np.zeros((32, 32, 1), "uint8")
    image[centre[0] - 1 : centre[0] + 2, centre[1] - 1 : centre[1] + 2] = 255
    predictor = as_predictor(model)
    assert predictor.feature_stages
    peak = np.unravel_index(explain(predictor, image).argmax(), (32, 32))
    assert np.abs(np.subtract(peak, centre)).max() <= 2


@pytest.mark.parametrize(("name", "has_maps"), [("shearlite", True), ("mlp", False)])
def test_feature_stages_compose_to_the_model(name, has_maps):
    predictor = as_predictor(zoo.build_model(name, input_shape=(3, 4, 1)))
    assert bool(predictor.feature_stages) == has_maps
    if has_maps:
        compute_maps, classify_maps = predictor.feature_stages
        images = ONE_HOT.images[:2] // 255
        assert_close(classify_maps(compute_maps(images)), predictor.probabilities(images))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("small_cnn", ["conv1_relu", "conv2_relu"]),
        ("shearlite_small", ["features", "block2_relu"]),
        ("cnn", []),
        ("mlp", []),
    ],
)
def test_detector_reads_the_learned_layers_before_the_last_maps(name, expected):
    assert select_detector_layers(zoo.build_model(name)) == expected


def test_learned_detector_holds_its_rate_in_keras_and_in_an_export(tmp_path, capsys):
    def make_images(seed):
        return (100 + 12 * random_normal(600, 8, 8, 1, seed=seed)).astype("uint8")

    model, images = zoo.small_cnn((8, 8, 1), 2), make_images(1)
    detector = as_predictor(model).fit_detector(Split(make_images(0), np.arange(600) % 2))
    model.familiarity = detector.get_config()
    assert detector.layers
    predictor = as_predictor(model)
    for rate in (0.05, 0.3):
        flags = unfamiliar(predictor, images, false_positive_rate=rate)
        assert flags.mean() == pytest.approx(rate, rel=0.5)

    export(model, tmp_path / "m.tflite", unfamiliar=True)
    samples = np.stack([images[0], make_stripes(1).images[0]])
    for index, image in enumerate(samples):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{index}.png")
    files = [str(tmp_path / name) for name in ("m.tflite", "0.png", "1.png")]
    assert main(["predict", *files, "--format", "json", "--false-positive-rate", "0.01"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["unfamiliar"] for row in rows] == [False, True]
    scores = np.array([row["novelty"] for row in rows])
    np.testing.assert_allclose(scores, predictor.compute_ood_scores(samples), rtol=0.01)

    model.adapt(images)
    assert model.familiarity is None
