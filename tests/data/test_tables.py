"""Tables of labels, as people and spreadsheets save them."""

import csv
import io
import zipfile

import pytest
from support import make_stripes, write_class_directories

from coshkeras.data import DataError, DataWarning, load_dataset, load_test_split

CLASSES = ["007", "NA", "café, noir"]
DIRECTORIES = ["a", "b", "c"]
ROWS = [[f"images/{DIRECTORIES[n % 3]}/{n:03}.png", CLASSES[n % 3]] for n in range(24)]
HEADER = ["file", "class"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_class_directories(
        tmp_path_factory.mktemp("table") / "images", make_stripes(24)
    ).parent


def format_csv(rows=ROWS, header=HEADER, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([header, *rows])
    return stream.getvalue()


def load_table(directory, content, name="labels.csv", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_dataset(directory / name, **options)


def add_column(heading, get_cell):
    return format_csv([[*row, get_cell(n)] for n, row in enumerate(ROWS)], [*HEADER, heading])


def assert_matches_expected_data(data, directory):
    assert data.class_names == CLASSES
    assert data.summary() == load_dataset(directory / "images").summary()


VARIANTS = {
    "clean": format_csv(),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "Unicode text": format_csv(delimiter="\t").encode("utf-16"),
    "semicolons": format_csv(delimiter=";"),
    "sep line": "sep=|\n" + format_csv(delimiter="|"),
    "old Mac lines": format_csv(lineterminator="\r"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "title and blank rows": "Labels, week 3\n,\n" + format_csv() + "\n,,\n",
    "other headings": format_csv(header=[" File Name", "LABEL "]),
    "other columns": format_csv(
        [[n, y, "", x] for n, (x, y) in enumerate(ROWS)], ["id", "class", "", "path"]
    ),
    "no header": format_csv(ROWS[1:], ROWS[0]),
    "header repeated": format_csv(ROWS[:9]) + format_csv(ROWS[9:]),
    "sorted otherwise": format_csv(ROWS[::-1]),
    "padded": format_csv([[f" {x} ", f"{y}\N{NO-BREAK SPACE}"] for x, y in ROWS]),
    "a line break in a cell": format_csv().replace(", noir", ",\nnoir", 2),
    "accents apart": format_csv().replace("é", "e\u0301"),
    "kept as text": format_csv([[x, f"'{y}" if y == "NA" else f'="{y}"'] for x, y in ROWS]),
    "Windows paths": format_csv().replace("/", "\\").replace(".png", ".PNG"),
    "bare names": format_csv([[x[-7:-4], y] for x, y in ROWS]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variants_match_the_class_directories(directory, variant):
    assert_matches_expected_data(load_table(directory, VARIANTS[variant]), directory)


def test_windows_1252_is_read_with_a_warning(directory):
    with pytest.warns(DataWarning, match="windows-1252"):
        assert_matches_expected_data(
            load_table(directory, format_csv().encode("cp1252")), directory
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "name", ["α", "✓", "≤5µm", "Größe", "猫", "قطة", "🐈", "1.0", "1e3", "TRUE"]
)
def test_class_names_are_preserved(directory, encoding, name):
    data = load_table(
        directory, format_csv().replace("NA", name).replace("é", "e").encode(encoding)
    )
    assert set(data.class_names) == {"007", name, "cafe, noir"}


def build_workbook(rows):
    """Return an .ods file whose first sheet has no labels."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p>'
        return f'<table:table-cell office:value-type="float" office:value="{value}">'

    def format_sheet(name, rows):
        cells = (
            "".join(f"{format_cell(value)}</table:table-cell>" for value in row) for row in rows
        )
        lines = "".join(f"<table:table-row>{row_cells}</table:table-row>" for row_cells in cells)
        return f'<table:table table:name="{name}">{lines}</table:table>'

    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<a>{format_sheet('a', [['Notes']])}{format_sheet('b', rows)}</a>"
        )
    return stream.getvalue()


def test_workbook_is_read(directory):
    assert_matches_expected_data(
        load_table(directory, build_workbook([HEADER, *ROWS]), "labels.ods"), directory
    )
    numbered = build_workbook([HEADER, *([x, n % 3 + 1.0] for n, (x, _) in enumerate(ROWS))])
    assert load_table(directory, numbered, "labels.ods").class_names == ["1", "2", "3"]


def build_xlsx(sheets, merged_ranges=()):
    """Return an .xlsx file with a sheet for each (visibility, rows) in `sheets`."""

    def format_cell(value):
        if value.startswith("#"):
            return f'<c t="e"><v>{value}</v></c>'
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if value else "<c/>"

    def format_relationship(key, kind, target):
        return f'<Relationship Id="{key}" Type="{namespace}/{kind}" Target="{target}"/>'

    stream, entries, relationships = io.BytesIO(), "", ""
    merges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged_ranges)
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile(stream, "w") as archive:
        for index, (state, rows) in enumerate(sheets):
            lines = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            content = f"<sheetData>{lines}</sheetData><mergeCells>{merges}</mergeCells>"
            archive.writestr(f"xl/worksheets/{index}.xml", f"<worksheet>{content}</worksheet>")
            entries += f'<sheet name="s{index}" state="{state}" r:id="r{index}"/>'
            relationships += format_relationship(
                f"r{index}", "worksheet", f"worksheets/{index}.xml"
            )
        root = format_relationship("w", "officeDocument", "xl/workbook.xml")
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{namespace}"><sheets>{entries}</sheets></workbook>',
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels", f"<Relationships>{relationships}</Relationships>"
        )
    return stream.getvalue()


def test_hidden_sheet_is_skipped(directory):
    content = build_xlsx([("hidden", [HEADER, *ROWS[:12]]), ("visible", [HEADER, *ROWS])])
    assert_matches_expected_data(load_table(directory, content, "labels.xlsx"), directory)


def test_merged_group_cells_keep_their_group(directory):
    rows = [[*HEADER, "patient"], *([*row, "" if n % 4 else f"p{n}"] for n, row in enumerate(ROWS))]
    content = build_xlsx([("visible", rows)], [f"C{n + 2}:C{n + 5}" for n in range(0, 24, 4)])
    expected = load_table(directory, add_column("patient", lambda n: f"p{n // 4 * 4}"))
    data = load_table(directory, content, "labels.xlsx")
    assert data.summary() == expected.summary()
    assert list(data.train.groups) == list(expected.train.groups)
    with pytest.warns(DataWarning, match=r"18 rows .* have no group"):
        load_table(directory, format_csv(rows[1:], rows[0]))
    with pytest.raises(DataError, match=r"18 rows .* have no group"):
        load_table(directory, build_workbook(rows), "labels.ods")


def test_error_cell_in_a_workbook_raises(directory):
    rows = [[*HEADER, "patient"], *([*row, f"p{n}" if n else "#N/A"] for n, row in enumerate(ROWS))]
    with pytest.raises(DataError, match="Row 2: its group is #N/A"):
        load_table(directory, build_xlsx([("visible", rows)]), "labels.xlsx")


def test_split_column_defines_the_splits(directory):
    data = load_table(
        directory, add_column("Split", lambda n: ["Train", "train", "val", "TEST"][n // 6])
    )
    assert [len(split) for split in data.splits.values()] == [12, 6, 6]
    assert set(data.test.names) == {str(directory / file) for file, _ in ROWS[18:]}
    assert load_test_split(directory / "labels.csv", (8, 8, 1), CLASSES)[1] == "the test split"


@pytest.mark.parametrize("heading", ["group", "Patient ID"])
def test_group_column_keeps_groups_in_one_split(directory, heading):
    data = load_table(directory, add_column(heading, lambda n: f"p{n // 4}"))
    assert set(data.train.groups).isdisjoint(data.test.groups)
    assert {*data.train.groups, *data.test.groups} == {"p0", "p1", "p2", "p3", "p4", "p5"}


def test_group_spellings_are_canonicalized(directory):
    templates = ["100{}", "1,00{}", "0100{}.0", "１ 00{}"]
    variant = load_table(directory, add_column("group", lambda n: templates[n % 4].format(n // 4)))
    assert (
        variant.summary()
        == load_table(directory, add_column("group", lambda n: 1000 + n // 4)).summary()
    )


@pytest.mark.parametrize(("name", "variant"), [("NA", "na"), ("007", "7")])
def test_similar_class_names_warn(directory, name, variant):
    with pytest.warns(DataWarning, match=f"'{name}' and '{variant}'"):
        load_table(directory, format_csv().replace(f",{name}", f",{variant}", 4))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        (format_csv([]), "no rows"),
        (
            format_csv([[*row, 1] for row in ROWS], ["x", "y", "z"]),
            "'file' and 'class'.*is: x, y, z",
        ),
        (format_csv(header=["file", "label", "category"]), "class: 'label' or 'category'"),
        (
            format_csv([*ROWS, ["x.png", "NA"], ["", "NA"]]),
            r"Row 26: .*x.png.*\n  Row 27: its file",
        ),
        (format_csv([*ROWS, [ROWS[0][0], " "]]), "Row 26: its class is blank"),
        (format_csv([*ROWS, [ROWS[0][0], "#N/A"]]), "Row 26: its class is #N/A, a formula error"),
        (
            add_column("note", lambda n: "ok").replace("019.png,NA,", '019.png,NA,"'),
            "Row 21 .*quote",
        ),
        (
            'file,class,note\n000.png,a,"big\n001.png,b,\n002.png,b,5"\n',
            "Row 2: .*stray quote",
        ),
        (format_csv().replace('"', ""), "Row 4: it has more cells"),
        (add_column("split", lambda n: "train" if n else "holdout"), "Row 2: .*'holdout'"),
        (
            format_csv(
                [[*row, "test" if n < 3 else "train", n // 4] for n, row in enumerate(ROWS)],
                [*HEADER, "split", "group"],
            ),
            r"group must be in one split.*'0' \(test and train\)",
        ),
    ],
)
def test_errors_name_the_row_and_the_cause(directory, content, message):
    with pytest.raises(DataError, match=message):
        load_table(directory, content)


def test_ambiguous_file_name_raises(tmp_path):
    for copy in ("old", "new"):
        write_class_directories(tmp_path / copy, make_stripes(3))
    with pytest.raises(DataError, match=r"000.png could be any of .*new.*old"):
        load_table(tmp_path, "file,class\n000.png,a\n")
