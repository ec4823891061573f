"""Test splits exclude training images, their duplicates and their groups."""

import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import write_class_directories

from coshkeras.data import (
    DataError,
    DataWarning,
    Split,
    dataset_from_arrays,
    for_fine_tuning,
    load_dataset,
    load_dataset_for,
    load_test_split,
)
from coshkeras.data.dataset import concatenate_splits

seeds = st.integers(0, 99)
SHAPE = (8, 8, 1)


def make_noise(count, size=8, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 1), dtype="uint8")


def get_image_set(split):
    return {image.tobytes() for image in split.images}


def get_rows(split):
    """Parse array indices from names such as images[7]."""
    return np.array([int(name.partition("[")[2][:-1]) for name in split.names])


def write_noise_images(root, count):
    """Write the first `count` images of a fixed sequence, in two classes."""
    return write_class_directories(root, Split(make_noise(count), np.arange(count) % 2))


@given(st.lists(st.integers(2, 40), min_size=2, max_size=6), seeds)
def test_holding_out_is_stratified_and_loses_nothing(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    pool = Split(np.arange(len(labels)).reshape(-1, 1, 1, 1), labels)
    rest, held_out = pool.hold_out(len(labels) // 4, seed=seed)
    assert sorted([*rest.images.flat, *held_out.images.flat]) == list(range(len(labels)))
    assert set(rest.labels) == set(labels)
    assert abs(np.bincount(held_out.labels, minlength=len(counts)) - np.divide(counts, 4)).max() < 2
    assert pool.sample(len(rest), seed=seed).fingerprint() == rest.fingerprint()


@given(st.lists(st.integers(2, 40), min_size=2, max_size=6), seeds)
def test_every_class_has_test_images_and_keeps_half_for_training(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    data = dataset_from_arrays(make_noise(len(labels)), labels, seed=seed)
    assert sorted([*get_rows(data.train), *get_rows(data.test)]) == list(range(len(labels)))
    assert all(1 <= row["test"] <= row["train"] for row in data.class_counts())


def test_seed_selects_about_20_percent():
    first, second = (
        dataset_from_arrays(make_noise(2000), [0, 1] * 1000, seed=s).test for s in (0, 1)
    )
    assert 350 < len(first) < 450
    assert len(get_image_set(first) & get_image_set(second)) < 120


@pytest.mark.parametrize("class_size", [2, 3])
def test_ties_between_small_classes_are_unbiased(class_size):
    images, labels = make_noise(200 * class_size), np.repeat(np.arange(200), class_size)
    pool = Split(images, labels)
    for split in (pool.hold_out(40 * class_size)[1], pool.sample(100)):
        assert 0.35 < np.mean(split.labels < 100) < 0.65


@given(seeds)
def test_exact_duplicates_share_a_split(seed):
    originals = np.random.default_rng(seed).integers(40, size=200)
    data = dataset_from_arrays(make_noise(40)[originals], originals % 2, seed=seed)
    train, validation, test = map(
        get_image_set, data.with_validation(30, seed=seed).splits.values()
    )
    assert not (train & test or train & validation or validation & test)


@pytest.mark.parametrize(("format", "size"), [("JPEG", 48), ("PNG", 96), ("WEBP", 64)])
def test_compressed_and_resized_duplicates_share_a_split(tmp_path, format, size):
    for index, pixels in enumerate(make_noise(40, size=12)):
        image = Image.fromarray(pixels[..., 0]).resize((48, 48))
        (directory := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        image.save(directory / f"{index}.png")
        image.resize((size, size)).save(directory / f"{index}.copy.{format}", format)
    data = load_dataset(tmp_path)
    assert [len(names) for names in data.copies()] == [2] * 40
    assert all(len(set(names) & set(data.test.names)) != 1 for names in data.copies())


def make_frames(scene_count, frame_count, drift=0.0):
    """Return noisy frames of random scenes, each fading by `drift` per frame, and scene indices."""
    rng = np.random.default_rng(frame_count)
    starts, directions = rng.normal(0, 50, (2, scene_count, 1, 8, 8))
    frames = starts + drift * np.arange(frame_count)[:, None, None] * directions
    frames = frames.reshape(-1, 8, 8) + rng.normal(128, 1, (scene_count * frame_count, 8, 8))
    return frames, np.repeat(np.arange(scene_count), frame_count)


@pytest.mark.parametrize(
    ("scene_count", "frame_count", "drift"),
    [(20, 2, 0), (20, 11, 0), (20, 12, 0), (4, 300, 0), (10, 40, 0.05), (3400, 3, 0)],
)
def test_frames_of_one_scene_share_a_split(scene_count, frame_count, drift):
    frames, scenes = make_frames(scene_count, frame_count, drift)
    data = dataset_from_arrays(frames, scenes % 2)
    assert set(scenes[get_rows(data.train)]).isdisjoint(scenes[get_rows(data.test)])
    assert [len(names) for names in data.copies()] == [frame_count] * scene_count


def test_near_duplicates_do_not_depend_on_the_pixel_scale():
    frames, scenes = make_frames(6, 15)
    for scaled in (frames / 255, frames * 257 + 1e5, frames * 1e-12):
        assert [len(names) for names in dataset_from_arrays(scaled, scenes % 2).copies()] == [
            15
        ] * 6


def test_scenes_that_show_every_class_or_a_whole_class_are_not_duplicates():
    frames, scenes = make_frames(3, 60)
    assert dataset_from_arrays(frames, np.arange(180) % 2).copies() == []
    assert dataset_from_arrays(frames, scenes).copies() == []


def test_rare_class_is_tested():
    labels = np.repeat([0, 1, 2], [200, 3, 1])
    with pytest.warns(DataWarning, match="too few images or groups to be tested: 2"):
        assert dataset_from_arrays(make_noise(204), labels).class_counts()[1]["test"] == 1


def test_photos_from_a_fixed_camera_are_not_duplicates():
    images = make_noise(1, size=32) // 2 + make_noise(60, size=32, seed=1) // 64
    assert dataset_from_arrays(images, [0, 1] * 30).copies() == []


def test_duplicates_across_provided_splits_warn():
    images = make_noise(20)
    test = {
        "test_images": np.concatenate([make_noise(3, seed=1), images[7:8]]),
        "test_labels": [0, 1] * 2,
    }
    message = (
        r"1 image has duplicates in more than one split.*\n  images\[7\] \(train\) = test_images\[3"
    )
    with pytest.warns(DataWarning, match=message):
        data = dataset_from_arrays(images, [0, 1] * 10, **test)
    assert (len(data.train), len(data.test)) == (20, 4)


def test_duplicates_with_two_labels_warn(tmp_path):
    shutil.copy(write_noise_images(tmp_path, 20) / "a/004.png", tmp_path / "b/same.png")
    with pytest.warns(DataWarning, match=r"labels:\n .*004.png \(a\) = .*same.png \(b\)"):
        load_dataset(tmp_path)


def test_valid_data_does_not_warn(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        load_dataset(write_noise_images(tmp_path, 20))
        load_dataset("sample")


@pytest.mark.parametrize("mixed", [False, True], ids=["a class each", "mixed classes"])
@given(seeds)
def test_groups_are_never_split(mixed, seed):
    groups = np.random.default_rng(seed).integers(30, size=300)
    labels = np.arange(300) % 3 if mixed else groups % 3
    data = dataset_from_arrays(make_noise(300), labels, groups=groups, seed=seed)
    data = data.with_validation(60, seed=seed)
    split_groups = [set(groups[get_rows(split)]) for split in data.splits.values()]
    assert sum(map(len, split_groups)) == len(set(groups))
    assert set(data.train.labels) == set(data.test.labels) == {0, 1, 2}
    assert 40 <= len(data.validation) <= 80


def test_duplicate_merges_two_groups():
    groups, images = np.arange(80) // 2, make_noise(80)
    images[2::4] = images[1::4]
    data = dataset_from_arrays(images, groups // 2 % 2, groups=groups)
    assert set(get_rows(data.train) // 4).isdisjoint(get_rows(data.test) // 4)


def test_single_group_per_class_raises():
    with pytest.raises(DataError, match="a single group"):
        dataset_from_arrays(make_noise(20), [0, 1] * 10, groups=["x", "y"] * 10)


def write_patients(root, image_count, count=20):
    for patient in range(count):
        for index, pixels in enumerate(make_noise(image_count, seed=patient)):
            (directory := root / "ab"[patient % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[..., 0]).save(directory / f"p{patient}_{index}.png")
    return root


def get_patients(split):
    return {name.rpartition("_")[0] for name in split.names}


def test_pattern_groups_keep_their_split(tmp_path):
    before = load_dataset(write_patients(tmp_path, 2), groups=r"/(p\d+)_")
    after = load_dataset(write_patients(tmp_path, 5), groups=r"p\d+")
    assert get_patients(after.train).isdisjoint(get_patients(after.test))
    assert get_patients(after.test) == get_patients(before.test)
    # The provenance stores the pattern, so new images of training patients are excluded.
    scored, _ = load_test_split(tmp_path, SHAPE, ["a", "b"], trained_on=before.trained_on())
    tuned = for_fine_tuning(load_dataset(tmp_path, seed=5), before.trained_on())
    assert set(scored.names) == set(tuned.test.names) == set(after.test.names)


@pytest.mark.parametrize(
    ("source", "groups", "message"),
    [
        (None, "p1", "does not match: a/p0_0.png"),
        (None, "(", "regular"),
        ("sample", "x", "paths"),
    ],
)
def test_invalid_group_patterns_raise(tmp_path, source, groups, message):
    with pytest.raises(DataError, match=message):
        load_dataset(source or write_patients(tmp_path, 1), groups=groups)


@pytest.mark.parametrize("count", [-5, 0, 2.5, 1991])
def test_invalid_validation_sizes_raise(count):
    with pytest.raises(ValueError, match=f"`validation` must.*validation={count}"):
        load_dataset("sample").with_validation(count)


@given(seeds)
def test_split_is_stable_when_images_are_added(seed):
    images, labels = make_noise(400, seed=seed), np.arange(400) % 2
    before = dataset_from_arrays(images[:100], labels[:100], seed=seed)
    after = dataset_from_arrays(images[::-1], labels[::-1], seed=seed)
    assert get_image_set(before.test) <= get_image_set(after.test)
    assert get_image_set(before.train) <= get_image_set(after.train)


def test_split_is_independent_of_file_name_format_and_size(tmp_path):
    before = load_dataset(write_noise_images(tmp_path, 60))
    for file in tmp_path.glob("*/*.png"):
        Image.open(file).convert("RGB").save(file.with_name(f"{99 - int(file.stem)}.bmp"))
        file.unlink()
    after = load_dataset(tmp_path, image_size=5, channels=3)
    assert {99 - int(name[-6:-4]) for name in after.test.names} == {
        int(name[-7:-4]) for name in before.test.names
    }


def serialize_provenance(data):
    return json.loads(json.dumps(data.trained_on()))


def test_fine_tuning_excludes_training_images_of_all_earlier_models(tmp_path):
    first = load_dataset(write_noise_images(tmp_path, 40))
    second = for_fine_tuning(
        load_dataset(write_noise_images(tmp_path, 80), seed=1), serialize_provenance(first)
    )
    assert get_image_set(first.test) < get_image_set(second.test)
    assert get_image_set(first.train) < get_image_set(second.train)
    assert for_fine_tuning(second, serialize_provenance(first)) is second

    unrelated = dataset_from_arrays(make_noise(20, seed=1), [0, 1] * 10)
    third = for_fine_tuning(unrelated, serialize_provenance(second))
    assert third.summary() == unrelated.summary()
    as_floats = dataset_from_arrays(make_noise(120).astype("float64"), [0, 1] * 60, seed=2)
    fourth = for_fine_tuning(as_floats, serialize_provenance(third))
    assert {i.tobytes() for i in make_noise(120)[get_rows(fourth.test)]}.isdisjoint(
        get_image_set(second.train)
    )


def test_provenance_matches_images_at_another_size(tmp_path):
    first = load_dataset(write_noise_images(tmp_path, 40), image_size=6)
    second = for_fine_tuning(
        load_dataset(tmp_path, image_size=5, seed=1), serialize_provenance(first)
    )
    assert set(second.test.names) == set(first.test.names)
    split, _ = load_test_split(
        tmp_path, (None, None, 1), ["a", "b"], trained_on=serialize_provenance(first)
    )
    assert split.fingerprint() == first.test.fingerprint()
    split, _ = load_test_split(tmp_path, (5, 5, 1), ["a", "b"], trained_on=first.get_provenance())
    assert set(split.names) == set(first.test.names)
    small = dataset_from_arrays(make_noise(40), [0, 1] * 20, image_size=6)
    full_size = for_fine_tuning(
        dataset_from_arrays(make_noise(40), [0, 1] * 20, seed=1), serialize_provenance(small)
    )
    assert set(full_size.test.names) == set(small.test.names)


def test_fine_tuning_needs_images_that_the_model_has_not_seen():
    first = dataset_from_arrays(make_noise(40), [0, 1] * 20)
    with pytest.raises(DataError, match="Cannot create a test split"):
        for_fine_tuning(
            dataset_from_arrays(first.train.images, first.train.labels), serialize_provenance(first)
        )
    test = {"test_images": first.train.images[:3], "test_labels": [0, 1, 0]}
    provided = dataset_from_arrays(make_noise(10, seed=1), [0, 1] * 5, **test)
    with pytest.warns(DataWarning, match=r"3 test images trained the starting.*test_images\[0\]"):
        assert for_fine_tuning(provided, serialize_provenance(first)).test is provided.test


@pytest.mark.parametrize(
    "change",
    [lambda d: d, lambda d: d.swapped(), lambda d: d.with_train_size(20).with_validation(4)],
)
def test_training_source_is_scored_on_held_out_images(tmp_path, change):
    data = change(load_dataset(write_noise_images(tmp_path, 60), seed=3))
    split, description = load_test_split(
        tmp_path, SHAPE, data.class_names, trained_on=serialize_provenance(data)
    )
    assert (split.fingerprint(), description) == (
        data.test.fingerprint(),
        "the images held out from training",
    )
    assert get_image_set(
        load_dataset_for(tmp_path, SHAPE, trained_on=serialize_provenance(data)).test
    ) == get_image_set(data.test)
    assert len(load_test_split(tmp_path, SHAPE, data.class_names)[0]) == 60


def test_scoring_excludes_training_images_after_source_changes(tmp_path):
    data = load_dataset(write_noise_images(tmp_path, 40))

    def load_scored_split():
        split, description = load_test_split(
            tmp_path, SHAPE, data.class_names, trained_on=serialize_provenance(data)
        )
        assert get_image_set(split).isdisjoint(get_image_set(data.train))
        return split, description

    write_noise_images(tmp_path, 100)
    assert get_image_set(data.test) < get_image_set(load_scored_split()[0])
    for name in data.test.names:
        (tmp_path / name).unlink()
    split, description = load_scored_split()
    assert (len(split), description) == (
        60,
        f"every image but the {len(data.train)} known from training",
    )


def test_a_model_that_trained_on_the_test_split_is_scored_on_the_other():
    data = load_dataset("sample").swapped()
    split, description = load_test_split(
        "sample", data.input_shape, data.class_names, trained_on=serialize_provenance(data)
    )
    assert (split.fingerprint(), description) == (data.test.fingerprint(), "the train split")


def test_description_states_when_only_training_images_remain(tmp_path):
    data = load_dataset(write_noise_images(tmp_path / "all", 40))
    seen = write_class_directories(tmp_path / "seen", data.train)
    _, description = load_test_split(
        seen, SHAPE, data.class_names, trained_on=serialize_provenance(data)
    )
    assert description == "every image, which the model trained on"


def test_cross_validated_model_has_no_held_out_images(tmp_path):
    data = load_dataset(write_noise_images(tmp_path, 40))
    merged = replace(data, train=concatenate_splits(data.train, data.test))
    provenance = replace(merged.get_provenance(holds_out=False), cross_validated_accuracy=0.5)
    with pytest.warns(DataWarning, match="cross-validated accuracy is 0.5000"):
        _, description = load_test_split(tmp_path, SHAPE, "ab", trained_on=provenance.to_dict())
    assert description == "every image, which the model trained on"
