"""The member and image size that a budget selects, and the memory that their export needs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import Dataset, Split, load_dataset
from coshkeras.export import export, tracing
from coshkeras.export.footprint import estimate_footprint
from coshkeras.export.formats.litert import convert_function
from coshkeras.export.quantization import quantize_model
from coshkeras.training import linear_probe
from coshkeras.training.config import resolve_training_config
from coshkeras.training.model_selection import choose_model
from coshkeras.utils.budget import Budget
from coshkeras.zoo.memory import estimate_memory_use
from coshkeras.zoo.models.shearlite_family import FAMILY
from coshkeras.zoo.presets import Preset

SAMPLE = load_dataset().train


def make_dataset(images, labels):
    split = Split(np.asarray(images, "uint8"), labels)
    return Dataset(split, split, [str(label) for label in np.unique(labels)])


def make_blank_dataset(*shape):
    return make_dataset(np.zeros((10, *shape)), np.arange(10))


@pytest.fixture
def prefer_larger_scales(monkeypatch):
    """Replace the probe by one for which every larger scale is better."""

    def measure_margins(images, labels, stem_strides):
        return np.full(len(labels), images.shape[1] / stem_strides)

    class UnalignedProbe:
        depends_on_position = prefers_fixed_features = False

    monkeypatch.setattr(linear_probe, "measure_margins", measure_margins)
    monkeypatch.setattr(linear_probe, "get_linear_probe", lambda split: UnalignedProbe)


@pytest.mark.parametrize(
    ("flash", "ram", "source", "expected"),
    [
        (None, None, (200, 200, 3), ("shearlite_medium", 96, 4)),
        (None, None, (64, 64, 3), ("shearlite_medium", 64, 3)),
        ("56KB", "44KB", (200, 200, 3), ("shearlite_small", 80, 4)),
        ("56KB", "44KB", (200, 200, 1), ("shearlite_small", 96, 4)),
        ("56KB", None, (200, 200, 3), ("shearlite_small", 128, 4)),
        ("512KB", "200KB", (200, 200, 3), ("shearlite_large", 128, 4)),
        ("512KB", "200KB", (64, 64, 3), ("shearlite_large", 64, 2)),
    ],
)
def test_budget_selects_the_largest_scale_then_the_widest_member(
    flash, ram, source, expected, prefer_larger_scales
):
    budget = Budget.parse_limits(flash, ram)
    model, arguments, data, hint, _ = choose_model(make_blank_dataset(*source), {}, budget=budget)
    assert (model, data.input_shape[0], arguments["stem_strides"]) == expected
    assert bool(hint) == (budget is None)
    if hint:  # The suggested budget gives the larger scale.
        _, flash, _, ram = hint.removesuffix(".").split()[-4:]
        larger = choose_model(
            make_blank_dataset(*source), {}, budget=Budget.parse_limits(flash, ram)
        )
        assert larger.data.input_shape[0] / larger.arguments["stem_strides"] == 32


@pytest.mark.parametrize(("has_stripes", "expected_size"), [(True, 96), (False, 64)])
def test_larger_images_are_chosen_only_if_fine_detail_matters(has_stripes, expected_size):
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    y, x = np.mgrid[:96, :96]
    images = 128 + 300 * ndimage.gaussian_filter(rng.normal(size=(40, 96, 96)), (0, 3, 3))
    if not has_stripes:  # Identical features at every size give no gain.
        images = np.zeros_like(images) + 255 * labels[:, None, None]
    else:  # Stripes that 64 pixels cannot resolve.
        images += 15 * np.sin(2.9 * np.where(labels[:, None, None], x, y) + rng.random((40, 1, 1)))
    data = make_dataset(images.clip(0, 255)[..., None], labels)
    assert choose_model(data, {}).data.input_shape[0] == expected_size


def test_classes_that_differ_in_position_get_a_thumbnail():
    boots, labels = SAMPLE.images[SAMPLE.labels == 9][:60], np.arange(60) % 2
    images = [np.roll(image, label, axis=0) for image, label in zip(boots, labels, strict=True)]
    assert choose_model(make_dataset(images, labels), {}).arguments["thumbnail"]
    dimmed = make_dataset(boots // (1 + labels[:, None, None, None]), labels)
    assert not choose_model(dimmed, {"weights": "synthetic"}).arguments["thumbnail"]


def test_small_images_get_the_three_scale_network_unless_the_family_is_needed():
    data = load_dataset().with_train_size(50)
    assert choose_model(data, {}).model == "shearlite"
    assert choose_model(data, {"weights": "synthetic"}).model == "shearlite_medium"
    assert choose_model(data, {}, budget=Budget(flash=100_000)).model == "shearlite_medium"


def test_strips_are_limited_by_their_pixel_count():
    data = make_dataset(np.zeros((4, 12, 400, 1)), np.arange(4) % 2)
    assert choose_model(data, {}).data.input_shape == (11, 370, 1)


def test_an_impossible_budget_names_the_smallest_one(prefer_larger_scales):
    data = make_blank_dataset(100, 100, 3)
    with pytest.raises(ValueError, match=r"smallest is --flash \d+KB --ram \d+KB") as error:
        choose_model(data, {}, budget=Budget(ram=10_000))
    _, flash, _, ram = str(error.value).partition("smallest is ")[2].partition(".")[0].split()
    smallest = Budget.parse_limits(flash, ram)
    assert choose_model(data, {}, budget=smallest).model == "shearlite_small"
    for smaller in (Budget(flash=smallest.flash - 1000), Budget(ram=smallest.ram - 1000)):
        with pytest.raises(ValueError, match="No model fits"):
            choose_model(data, {}, budget=smaller)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--flash 56", "No model fits"),
        ("--flash 56GB", "--flash"),
        ("--ram 0KB", "--ram"),
        ("--flash 1MB --model wavpool", "shearlite family"),
    ],
)
def test_invalid_budgets_are_refused(options, message, tmp_path, capsys):
    assert main(["train", "--out", str(tmp_path), *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("weights", [None, "synthetic"])
def test_unrestricted_runs_never_read_restricted_weights(weights, monkeypatch):
    names, get_weights_path = set(), Preset.get_weights_path
    monkeypatch.setattr(
        Preset, "get_weights_path", lambda self: names.add(self.name) or get_weights_path(self)
    )
    data = load_dataset().with_train_size(20)
    resolve_training_config("auto", data, arguments={"weights": weights})
    assert names == {"synthetic"}


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])  # An export takes seconds.
@example("shearlite_small", (80, 80, 3), 10, 4, False)
@example("shearlite_large", (55, 96, 1), 2, 3, False)  # With gathered rows and explicit padding.
@given(
    model=st.sampled_from([*FAMILY]),
    shape=st.tuples(st.integers(4, 100), st.integers(4, 100), st.sampled_from([1, 3, 4])),
    classes=st.integers(2, 100),
    stem_strides=st.integers(2, 4),
    thumbnail=st.booleans(),
)
def test_estimate_is_a_tight_upper_bound(model, shape, classes, stem_strides, thumbnail):
    rng = np.random.default_rng(0)
    network = zoo.build_model(
        model, input_shape=shape, classes=classes, stem_strides=stem_strides, thumbnail=thumbnail
    )
    for weight in network.weights:  # Equal arrays would be stored only once.
        weight.assign(weight + rng.uniform(0, 0.05, weight.shape))
    images = rng.integers(256, size=(2, *shape), dtype="uint8")
    function = tracing.trace_model(*tracing.prepare_model(network, images, "int8"), 1, None)
    actual = estimate_footprint(quantize_model(convert_function(function), images, "int8"))
    estimate = estimate_memory_use(model, network.arguments)
    assert 0 <= estimate.flash - actual.flash_bytes < 6000
    assert 0 <= estimate.ram - actual.arena_bytes < 8000


def test_export_refuses_to_exceed_the_budget_of_the_saved_model(tmp_path):
    model = zoo.mlp((28, 28, 1), hidden_size=8)
    model.metadata = replace(model.metadata, budget=Budget(flash=5000))
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"needs --flash \d+KB.*flash=5,000 bytes"):
        export(
            zoo.load_model(tmp_path),
            tmp_path / "m.tflite",
            "micro",
            calibration_images=SAMPLE.images[:8],
        )
    assert not (tmp_path / "m.tflite").exists()
