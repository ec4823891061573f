"""Data sets in the layouts in which they are published."""

import io
import json
import warnings
import zipfile

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from support import REFERENCE

from coshkeras.data import DataError, DataWarning, load_dataset, load_test_split, read_images
from coshkeras.data.reloading import resize_dataset

pytestmark = pytest.mark.filterwarnings("ignore::coshkeras.data.DataWarning")
CLASSES = ["bolt", "clip", "nut"]
PIXELS = np.random.default_rng(0).integers(256, size=(18, 8, 8), dtype="uint8")
# Each image's index, class and split.
ROWS = [(index, CLASSES[index % 3], "train" if index < 12 else "test") for index in range(18)]


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def write_layout(root, image_template, tables=()):
    """Write each image, and a line for it in each (path, header, line) of `tables`.

    Templates have the fields `index`, `label`, `split`, `is_test`, `code` and `lesion`.
    """
    for index, label, split in ROWS:
        fields = {"index": index, "label": label, "split": split, "code": index % 3}
        fields |= {"is_test": split == "test", "lesion": index % 6}
        path = root / image_template.format(**fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_png(PIXELS[index]))
        for name, header, line in tables:
            table = root / name.format(**fields)
            text = table.read_text() if table.exists() else header
            table.write_text(f"{text}{line.format(**fields)}\n")
    return root


def assert_has_expected_splits(data):
    assert data.class_names == CLASSES
    assert not data.origin.is_automatic_split
    for name, split in data.splits.items():
        actual = {
            (image.tobytes(), CLASSES[label])
            for image, label in zip(split.images, split.labels, strict=True)
        }
        assert actual == {
            (PIXELS[index].tobytes(), label) for index, label, key in ROWS if key == name
        }


LAYOUTS = {
    "a table in each split": (
        "{split}/{index}.png",
        [("{split}/labels.csv", "id,kind\n", "{index},{label}")],
    ),
    "JSON Lines": (
        "archive/{split}/{index}.png",
        [("archive/{split}/metadata.jsonl", "", '{{"file_name": "{index}.png", "y": "{label}"}}')],
    ),
    "path label lists": ("images/my {index}.png", [("{split}.txt", "", "my {index}.png {label}")]),
    "path lists": ("{label}/{index}.png", [("{split}.txt", "", "{label}/{index}.png")]),
    "tables named as splits": (
        "{split}/{index}.png",
        [("{split}.csv", "Width,ClassId,Path\n", "{lesion},{label},{split}/{index}.png")],
    ),
    "split names in a column": (
        "images/{index}.png",
        [("table.csv", "a,b,Usage\n", "{index},{label},{split}ing")],
    ),
    "booleans in a column": (
        "images/{index}.png",
        [("table.csv", "a,b,holdout\n", "{index},{label},{is_test}")],
    ),
    "splits in the paths": (
        "seg_{split}/{index}.png",
        [("table.csv", "a,b\n", "{index}.png,{label}")],
    ),
    "dotted file names": ("{split}ing/{label}.{index}.png", []),
    "numbered file names": ("{split}/{label}_{index}.png", []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_its_classes_and_splits(tmp_path, layout):
    assert_has_expected_splits(load_dataset(write_layout(tmp_path, *LAYOUTS[layout])))


def test_edge_impulse_export_is_read(tmp_path):
    files = [
        {
            "path": f"{split}ing/{index}.png",
            "category": f"{split}ing",
            "label": {"type": "label", "label": label},
        }
        for index, label, split in ROWS
    ]
    (tmp_path / "info.labels").write_text(json.dumps({"version": 1, "files": files}))
    assert_has_expected_splits(load_dataset(write_layout(tmp_path, "{split}ing/{index}.png")))


def test_label_studio_export_is_read(tmp_path):
    tasks = [
        {
            "image": f"/data/upload/3/0a1b2c3d-{index}.png",
            "id": index,
            "choice": label,
            "annotator": 1,
        }
        for index, label, _ in ROWS
    ]
    table = write_layout(tmp_path, "images/{index}.png") / "project.json"
    table.write_text(json.dumps(tasks))
    assert load_dataset(table).class_names == CLASSES
    tasks[4]["choice"] = {"choices": ["nut", "bolt"]}
    table.write_text(json.dumps(tasks))
    with pytest.raises(DataError, match=r"several labels: 4\.png"):
        load_dataset(table)


def test_parquet_shards_with_embedded_images_are_read(tmp_path):
    info = {"info": {"features": {"label": {"names": CLASSES, "_type": "ClassLabel"}}}}
    (tmp_path / "data").mkdir()
    for shard in range(3):
        rows = ROWS[6 * shard : 6 * shard + 6]
        images = [{"bytes": encode_png(PIXELS[index]), "path": None} for index, _, _ in rows]
        table = pyarrow.table(
            {"img": images, "label": [0, 1, 2] * 2}, metadata={"huggingface": json.dumps(info)}
        )
        parquet.write_table(table, tmp_path / f"data/{rows[0][2]}-0000{shard}-of-00003.parquet")
    data = load_dataset(tmp_path)
    assert_has_expected_splits(data)
    assert resize_dataset(data, (4, 4)).summary() == load_dataset(tmp_path, image_size=4).summary()


def test_unlabeled_test_table_is_skipped(tmp_path):
    write_layout(tmp_path, "{split}/{index}.png", [("{split}.csv", "id,kind\n", "{index},{label}")])
    (tmp_path / "test.csv").write_text("id\n12\n13\n")
    (tmp_path / "sample_submission.csv").write_text("id,kind\n12,nut\n13,nut\n")
    with pytest.warns(DataWarning, match="test.csv is skipped"):
        data = load_dataset(tmp_path)
    assert len(data.train) + len(data.test) == 12


def test_selected_columns_settle_an_ambiguous_table_and_are_recorded(tmp_path):
    line = "{index},{label},{lesion},{is_test}"
    table = (
        write_layout(tmp_path, "images/{index}.png", [("t.csv", "a,dx,site,b\n", line)]) / "t.csv"
    )
    with pytest.raises(DataError, match=r"is the label: 'dx', 'site', 'b'.*--label-column"):
        load_dataset(table)
    with pytest.raises(DataError, match=r"`label_column` must be a column.*'dx'.*label_column='x'"):
        load_dataset(table, label_column="x")
    with pytest.warns(DataWarning, match="Values of 'site' repeat"):
        load_dataset(table, label_column="dx")
    assert_has_expected_splits(load_dataset(table, label_column="dx", split_column="b"))
    data = load_dataset(table, label_column="dx", group_column="site")
    assert set(data.train.groups).isdisjoint(data.test.groups)
    trained_on = json.loads(json.dumps(data.trained_on()))
    split, _ = load_test_split(table, data.input_shape, CLASSES, trained_on=trained_on)
    assert split.fingerprint() == data.test.fingerprint()
    with pytest.raises(DataError, match="Only a table has columns"):
        load_dataset("sample", label_column="dx")


def test_repeated_identifier_is_a_group(tmp_path):
    tables = [("t.csv", "lesion_id,image_id,dx\n", "{lesion},{index},{label}")]
    with pytest.warns(DataWarning, match="same 'lesion_id'"):
        data = load_dataset(write_layout(tmp_path, "images/{index}.png", tables) / "t.csv")
    assert set(data.train.groups).isdisjoint(data.test.groups)


def test_augmented_versions_share_a_split(tmp_path):
    data = load_dataset(write_layout(tmp_path / "a", "{label}/p{lesion}_jpg.rf.{index}.png"))
    assert len(data.test) == 9
    assert set(data.train.groups).isdisjoint(data.test.groups)
    with pytest.warns(DataWarning, match="Related images are in several splits"):
        load_dataset(write_layout(tmp_path / "b", "{split}/{label}/p{lesion}_jpg.rf.{index}.png"))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{label}/images/{index}.png", "{label}/masks/{index}.png"),
        ("{label}/scan ({index}).png", "{label}/scan ({index})_mask.png"),
        ("images/{label}/{index}.png", "masks/{label}/{index}.png"),
    ],
)
def test_masks_are_skipped(tmp_path, images, masks):
    expected = load_dataset(write_layout(tmp_path, images))
    assert load_dataset(write_layout(tmp_path, masks)).summary() == expected.summary()


def test_a_class_may_be_named_masks(tmp_path):
    write_layout(tmp_path, "masks/{label}/{index}.png")
    write_layout(tmp_path, "no_masks/{label}/{index}_mask.png")
    assert sum(map(len, load_dataset(tmp_path).splits.values())) == 36


@pytest.mark.parametrize("marker", ["-1", "", "no_label"])
def test_unlabeled_rows_are_skipped(tmp_path, marker):
    table = (
        write_layout(tmp_path, "{index}.png", [("t.csv", "file,y\n", "{index}.png,{code}")])
        / "t.csv"
    )
    table.write_text(table.read_text().replace(",2", f",{marker}"))
    with pytest.warns(DataWarning, match=r"Unlabelled images are skipped \(6\)"):
        assert load_dataset(table).class_names == ["0", "1"]


def test_zero_padded_classes_match(tmp_path):
    write_layout(tmp_path, "0000{code}/{index}.png")
    split, _ = load_test_split(tmp_path, (8, 8, 1), ["2", "1", "0"], unknown=True)
    assert split.labels.tolist() == [2] * 6 + [1] * 6 + [0] * 6
    np.testing.assert_array_equal(read_images(split.names), split.images)


def test_table_beside_class_directories_warns(tmp_path):
    write_layout(tmp_path, "part{is_test}/{index}.png", [("t.csv", "id,dx\n", "{index},{label}")])
    with pytest.warns(DataWarning, match=r"To read them from .*t\.csv"):
        load_dataset(tmp_path)


# Each source's class count, and either its image count or the sizes of the splits that it states.
SHARED_LAYOUTS = {
    "two_columns/train.csv": (3, 18),
    "one_hot_per_split": (3, [12, 6, 6]),
    "augmented_versions": (3, 54),
    "space_separated/train.txt": (3, 18),
    "jsonl_per_split": (3, [12, 6]),
    "class_in_file_name": (3, [12, 6]),
    "boolean_split/labels.csv": (3, [9, 9]),
    "split_in_paths/labels.csv": (3, [9, 9]),
    "unknown_group_column/labels.csv": (3, 45),
    "images_and_masks": (2, 16),
    "minus_one/labels.csv": (3, 18),
    "merged_cells/labels.xlsx": (2, 48),
}


def test_shared_layouts_give_their_expected_results(tmp_path):
    if not (archive := REFERENCE.parent / "cases/layouts.zip").exists():
        pytest.skip("the shared layouts are absent; set COSHKERAS_SHARED")
    with zipfile.ZipFile(archive) as file:
        file.extractall(tmp_path)
    for source, expected in SHARED_LAYOUTS.items():
        data = load_dataset(tmp_path / source)
        sizes = list(map(len, data.splits.values()))
        actual = sum(sizes) if data.origin.is_automatic_split else sizes
        assert (len(data.class_names), actual) == expected, source
        if source.startswith(("augmented", "unknown", "merged")):
            assert set(data.train.groups).isdisjoint(data.test.groups)
    for source, message in (("multi_label", "several labels"), ("stray_quote", "Row 9")):
        with pytest.raises(DataError, match=message):
            load_dataset(tmp_path / source / "labels.csv")
    with warnings.catch_warnings(action="error", category=DataWarning):
        assert load_dataset(tmp_path / "greek_utf8/labels.csv").class_names == ["α", "β"]
