"""The commands, end to end from class directories to an exported file."""

import csv
import io
import json

import pytest
from support import make_stripes, write_class_directories

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.cli.output import print_csv
from coshkeras.cli.parser import build_parser

CLASS_NAMES = ["007", "=1+1", "猫 $x_$"]


def run_command(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    write_class_directories(root / "photos", make_stripes(60), CLASS_NAMES)
    options = [
        "--model",
        "wavpool",
        "--set",
        "hidden_size=32",
        "--validation",
        "6",
        "--class-weights",
    ]
    assert main(["train", "--data", str(root / "photos"), "--out", str(root), *options]) == 0
    return root


def test_evaluate_repeats_the_runs_score(run_directory, capsys):
    record = json.loads((run_directory / "metrics.json").read_text())
    arguments = "evaluate", run_directory / "model.keras", "--data", run_directory / "photos"
    report = json.loads(run_command(capsys, *arguments, "--format", "json"))
    assert report["images"] == record["data"]["test_images"] < 20
    assert report["accuracy"] == record["test_accuracy"]
    assert record["test_accuracy"] == 1
    assert record["fit_seconds"] > 0
    assert all(text in run_command(capsys, *arguments) for text in ("macro F1", "AUC", "007"))


def test_predict_in_each_format(run_directory, capsys):
    arguments = (
        "predict",
        run_directory,
        run_directory / "photos/007/000.png",
        run_directory / "photos" / CLASS_NAMES[1],
    )
    rows = json.loads(run_command(capsys, *arguments, "--format", "json"))
    assert [row["class"] for row in rows] == ["007"] + ["=1+1"] * 20
    assert 0.5 < rows[0]["confidence"] <= 1
    assert "007  " in run_command(capsys, *arguments)
    text = run_command(capsys, *arguments, "--format", "csv").removeprefix("\ufeff")
    assert [row["class"] for row in csv.DictReader(io.StringIO(text))][:2] == ["'007", "'=1+1"]


@pytest.mark.parametrize(
    "name", ["=A1", "+1", "-x", "@x", "007", "1e5", "1/2", "MARCH1", "TRUE", "\tx"]
)
def test_csv_escapes_spreadsheet_formulas_and_numbers(name, capsys):
    print_csv([{"escaped": name, "plain": 'cat, "2"', "file": "1.png"}])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1] == [
        f"'{name}".replace("\t", r"\t"),
        'cat, "2"',
        "1.png",
    ]


def test_fine_tuning_on_new_classes_and_numbered_directories(
    run_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "new", make_stripes(20, classes=2, size=16), ["x", "y"])
    for _ in range(2):
        run_command(
            capsys, "train", "--weights", run_directory, "--data", "new", "--epochs", 1, "--augment"
        )
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["wavpool", "wavpool-2"]
    model = zoo.load_model("runs/wavpool-2")
    assert (list(model.class_names), model.input_shape) == (["x", "y"], (None, 8, 8, 1))


def test_export_verifies_on_the_runs_test_split(run_directory, tmp_path, capsys):
    output = run_command(
        capsys,
        "export",
        run_directory,
        "--int8",
        "--out",
        tmp_path / "m.tflite",
    )
    assert all(text in output for text in ("KB", "ms an image", "same class for 100.00%"))
    record = json.loads((run_directory / "metrics.json").read_text())
    assert f"on {record['data']['test_images']} test images" in output

    zoo.load_model(run_directory).save(tmp_path / "moved.keras")
    assert (
        main(["export", str(tmp_path / "moved.keras"), "--int8", "--out", str(tmp_path / "x")]) == 1
    )
    assert "with --data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --seed -1", "--seed must be"),
        ("train --model mlp --set hidden_size=1000000000", "--set hidden_size must be at most"),
        ("train --model mlp --set dropout=1.0", "--set dropout must be"),
        ("train --model mlp --augment 1000", "--augment must be at most 27"),
        ("predict {} \x1b[2Jgone.png", r"\x1b[2Jgone"),
        ("train --train-size 5000", "--train-size must be at most"),
        ("train --out {}", "holds a run. Choose another directory, or pass `overwrite=True` (--"),
        ("tune --out {}", "already holds a run"),
        ("tune --space paper --out {}/new", "14,000"),
        ("evaluate {}", "not among the training classes"),
        ("predict {} {}/metrics.json", "Cannot read the image"),
        ("predict {}/metrics.json {}/photos", "Cannot read"),
        ("export {} --format saved_model --overwrite --out {}/photos", "cannot replace"),
    ],
)
def test_input_errors_print_one_line(
    run_directory, capsys, arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main([argument.format(run_directory) for argument in arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_every_option_has_help():
    (commands,) = (action for action in build_parser()._actions if action.dest == "command")
    assert len(commands.choices) == 8
    for name, parser in commands.choices.items():
        assert [action.dest for action in parser._actions if not action.help] == [], name
        assert "%(" not in parser.format_help()


@pytest.mark.parametrize(
    "arguments",
    [
        "train --data a --data b",
        "train --model a --model b",
        "tune --groups a --groups b",
        "evaluate model --data a --data b",
        "predict model image --explain a --explain b",
        "export model --out a --out b",
    ],
)
def test_a_second_path_or_name_is_an_error(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert "takes one value. Received: 'a' and 'b'" in capsys.readouterr().err


def test_a_second_number_overrides_the_first_with_a_warning(capsys):
    arguments = "train", "--epochs=1", "--data=a", "--epochs=2", "--data=a"
    assert build_parser().parse_args(arguments).epochs == 2
    assert capsys.readouterr().err == "Warning: --epochs 2 overrides --epochs 1.\n"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("evaluate {0} --data {0}/photos --out {1}", "predictions.csv"),
        ("predict {0} {0}/photos/007/000.png --explain {1}", "1-000-evidence.png"),
    ],
)
def test_only_our_own_output_is_replaced(run_directory, arguments, name, tmp_path, capsys):
    arguments = [argument.format(run_directory, tmp_path) for argument in arguments.split()]
    (tmp_path / name).write_text("mine")
    assert main(arguments) == 1
    assert name in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    for _ in range(2):
        run_command(capsys, *arguments)


def test_train_and_export_print_the_starting_weights_terms(tmp_path, capsys):
    write_class_directories(tmp_path / "photos", make_stripes(15), CLASS_NAMES)
    options = "--weights", "wavpool:mnist", "--recipe", "fast", "--epochs", 1
    outputs = [
        run_command(
            capsys, "train", "--data", tmp_path / "photos", "--out", tmp_path / "run", *options
        ),
        run_command(capsys, "export", tmp_path / "run", "--out", tmp_path / "model.tflite"),
    ]
    terms = zoo.load_model("wavpool:mnist").metadata.starting_weights.license
    assert all(f"wavpool:mnist: {terms}" in output for output in outputs)
