"""The automatic configuration preserves the labels, and options override it."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from sklearn.kernel_ridge import KernelRidge

from coshkeras import training, zoo
from coshkeras.cli import main
from coshkeras.data import Dataset, Split, dataset_from_arrays, load_dataset
from coshkeras.training import choose_recipe
from coshkeras.training.augmentation import Augmentation
from coshkeras.training.config import resolve_training_config
from coshkeras.training.linear_probe import compute_kernel, compute_leave_one_out_margins
from coshkeras.training.trainer import Trainer

SAMPLE = load_dataset().train
BOOTS = SAMPLE.images[SAMPLE.labels == 9][:60]
ARROW = np.array([(-1, 0), (1, 0), (0.6, -0.4), (1, 0), (0.6, 0.4)])
TRIANGLE = np.array([(-1, 1), (1, 1), (0, -1), (-1, 1)])
SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)])


def make_boot_split(*transforms):
    """Return boots, in classes that differ only in which of the `transforms` was applied."""
    labels = np.arange(len(BOOTS)) % len(transforms)
    images = [transforms[label](image) for image, label in zip(BOOTS, labels, strict=True)]
    return Split(np.rint(images).astype("uint8"), labels)


def make_noise_split():
    """Return isotropic noise, in two classes that differ in scale."""
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    noise = [rng.integers(256, size=(32 // scale,) * 2) for scale in 2 + 2 * labels]
    images = [np.kron(image, np.ones((32 // len(image),) * 2)) for image in noise]
    return Split(np.uint8(images)[..., None], labels)


def make_shape_split(*shapes, count=24):
    """Return outlines at random positions in noise, with a class for each (points, radius)."""
    rng, labels = np.random.default_rng(0), np.arange(count * len(shapes)) % len(shapes)
    images = []
    for points, radius in (shapes[label] for label in labels):
        image = Image.new("L", (48, 48), 60)
        outline = np.multiply(points, radius * rng.uniform(0.95, 1.05)) + rng.uniform(12, 36, 2)
        ImageDraw.Draw(image).line(outline.ravel().tolist(), 200, 2)
        images.append(image + rng.normal(0, 20, (48, 48)))
    return Split(np.clip(images, 0, 255).astype("uint8")[..., None], labels)


@pytest.fixture
def resolve_command(tmp_path, monkeypatch):
    """Return a function from the options of `coshkeras train` to its configuration."""
    configs = []
    monkeypatch.setattr(Trainer, "execute_run", lambda trainer: configs.append(trainer.config))
    monkeypatch.setattr("coshkeras.cli.commands.common.print_run", print)

    def resolve_options(options):
        assert main(["train", "--out", str(tmp_path / "run"), *options.split()]) == 0
        return configs.pop()

    return resolve_options


def test_leave_one_out_margins_equal_those_of_refitting():
    vectors, copies = np.random.default_rng(0).normal(size=(2, 9, 20)) / 4
    labels = np.arange(9) % 3
    targets = np.eye(3)[labels] - 1 / 3
    for row, margin in enumerate(
        compute_leave_one_out_margins(compute_kernel(vectors, copies), labels)
    ):
        others = np.arange(9) != row
        ridge = KernelRidge(0.1, kernel="polynomial", degree=1, gamma=1, coef0=1)
        ridge.fit(np.vstack([vectors[others], copies[others]]), np.tile(targets[others], (2, 1)))
        scores = ridge.predict(vectors[[row]])[0]
        assert margin == pytest.approx(scores[labels[row]] - np.delete(scores, labels[row]).max())


@pytest.mark.parametrize(
    ("field", "transforms"),
    [
        ("flip", (np.copy, np.fliplr)),
        ("flip_vertical", (np.copy, np.flipud)),
        ("turn", (np.copy, np.rot90)),
        ("gain", (lambda x: x / 8 + 100, lambda x: 1.1 * (x / 8 + 100))),
        ("shift", (np.copy, lambda x: np.roll(x, 1, axis=0))),
    ],
)
def test_augmentation_that_changes_the_class_is_disabled(field, transforms):
    assert not getattr(choose_recipe(make_boot_split(*transforms)), field)


def test_one_flipped_pair_among_many_small_classes_disables_flips():
    rows = np.concatenate([np.flatnonzero(SAMPLE.labels == label)[:5] for label in range(9)])
    images = np.concatenate([SAMPLE.images[rows], BOOTS[:5], BOOTS[5:10, :, ::-1]])
    assert not choose_recipe(Split(images, np.arange(11).repeat(5))).flip


def test_left_and_right_arrows_among_easy_classes_disable_flips():
    recipe = choose_recipe(make_shape_split((ARROW, 6), (-ARROW, 6), (TRIANGLE, 9), (SQUARE, 9)))
    assert not (recipe.flip or recipe.turn)
    assert recipe.shift


def test_classes_that_differ_in_size_disable_zoom():
    split = make_shape_split((TRIANGLE, 8), (TRIANGLE, 10), (SQUARE, 9), (ARROW, 9))
    assert not choose_recipe(split, flip_vertical=False).zoom


def test_classes_that_differ_in_sharpness_disable_blur():
    split = SAMPLE.take(np.flatnonzero(SAMPLE.labels == 6)[:120])
    images = split.images.copy()
    images[::2] = ndimage.gaussian_filter(images[::2].astype(float), (0, 0.6, 0.6, 0)).round()
    assert not choose_recipe(Split(images, np.arange(120) % 2)).blur


def test_inseparable_classes_get_only_shift_and_gain():
    recipe = choose_recipe(Split(make_noise_split().images[::2], np.arange(30) % 2))
    assert recipe.augmentation == Augmentation(shift=2, gain=0.12)


def test_recorded_epochs_reproduce_the_recipe():
    split = make_noise_split()
    recipe = choose_recipe(split)
    assert (recipe.epochs, recipe.epochs_per_execution, recipe.repeats) == (500, 25, None)
    assert choose_recipe(split, epochs=recipe.epochs) == recipe


def test_isotropic_textures_get_flips_and_rotations():
    recipe = choose_recipe(make_noise_split())
    assert (recipe.flip, recipe.flip_vertical, recipe.turn) == (True, True, True)
    assert not recipe.class_weights


def test_aligned_images_are_halved_and_train_at_a_higher_rate():
    split = make_boot_split(np.copy, np.fliplr)
    enlarged = Split(ndimage.zoom(split.images, (1, 2, 2, 1), order=1), split.labels)
    config = resolve_training_config("auto", Dataset(enlarged, enlarged, ["left", "right"]))
    assert (config.data.input_shape, config.recipe.learning_rate) == ((28, 28, 1), 0.008)


def test_a_rare_class_is_weighted_in_images_of_any_kind():
    images = np.random.default_rng(0).normal(size=(9, 5, 100, 4)).astype("float32")
    recipe = choose_recipe(Split(images, np.array([0] * 8 + [1])), epochs=3, zoom=0)
    assert (recipe.class_weights, recipe.epochs, recipe.repeats, recipe.zoom) == (True, 3, None, 0)


def test_the_command_and_python_make_the_same_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("coshkeras.training.auto_config._MAX_PASSES", 1)
    split = SAMPLE.take(np.flatnonzero(np.isin(SAMPLE.labels, [2, 4, 6]))[:45])
    images = split.images.repeat(4, axis=1).repeat(3, axis=2)
    np.savez(tmp_path / "tops.npz", x_train=images, y_train=split.labels)
    assert main(["train", "--data", str(tmp_path / "tops.npz"), "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "--model shearlite_medium --weights synthetic --image-size " in printed
    assert "bytes of flash and an arena of" in printed
    assert "--no-flip-vertical " in printed

    run = training.train("auto", dataset_from_arrays(images, split.labels))
    record = json.loads((tmp_path / "metrics.json").read_text())
    for key in ("recipe", "arguments", "starting_weights_sum", "history"):
        assert run.record[key] == record[key]
    assert run.data.input_shape == run.model.input_shape[1:]
    start = zoo.shearlite_medium(weights="synthetic").get_layer("last").get_weights()[0]
    np.testing.assert_allclose(run.model.get_layer("last").get_weights()[0], start, atol=0.02)

    assert main(["evaluate", str(tmp_path), "--data", str(tmp_path / "tops.npz")]) == 0
    assert "held out from training" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "model", "weights", "fields"),
    [
        (
            "--flip-vertical --no-flip --weights photos",
            "shearlite",
            "photos",
            {"flip_vertical": True, "flip": False, "zoom": 0},
        ),
        ("--weights none --recipe fast --model shearlite", "shearlite", None, {"shift": 0}),
        ("--weights shearlite:photos --recipe fast", "shearlite", "photos", {"shift": 0}),
        (
            "--recipe paper --flash 56KB",
            "shearlite_small",
            "synthetic",
            {"schedule": "constant"},
        ),
        ("--model shearnet", "shearnet", None, {"epochs": 20, "weight_decay": 0}),
    ],
)
def test_options_override_the_choices(options, model, weights, fields, resolve_command):
    config = resolve_command(f"--train-size 30 --zoom 0 {options}")
    starting_weights = config.model.metadata.starting_weights
    assert config.model.builder == model
    assert (starting_weights and starting_weights.name) == (weights and f"{model}:{weights}")
    assert fields.items() <= vars(config.recipe).items()


def test_bare_preset_name_does_not_change_the_model(resolve_command, capsys):
    assert main(["train", "--weights", "fashion_mnist"]) != 0
    assert "tiny_coshnet:fashion_mnist" in capsys.readouterr().err
    config = resolve_command("--model wavpool --weights fashion_mnist --train-size 30")
    assert config.model.metadata.starting_weights.name == "wavpool:fashion_mnist"


def test_command_and_python_choose_on_the_merged_splits(resolve_command, tmp_path):
    split = make_noise_split()
    np.savez(tmp_path / "noise.npz", x_train=split.images, y_train=split.labels)
    expected = resolve_training_config("auto", load_dataset(tmp_path / "noise.npz"), folds=2)
    actual = resolve_command(f"--data {tmp_path / 'noise.npz'} --folds 2")
    assert actual.settings == expected.settings
    assert actual.settings["data"]["train_images"] == len(split)
