"""Files stored by each release still load completely, and the latest manual's examples run."""

import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from support import ROOT, assert_close, list_example_steps, run_examples

from coshkeras import layers, training, zoo
from coshkeras.cli import main
from coshkeras.export import load_exported
from coshkeras.training.checkpoints import CheckpointCallback

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


def parametrize_by_file(pattern, archives=ARCHIVES):
    """Parametrize a test by every file that matches `pattern`, in each of `archives`."""
    cases = [
        pytest.param(archive, name, id=f"{archive.stem}/{name}")
        for archive in archives
        for name in zipfile.ZipFile(archive).namelist()
        if Path(name).match(pattern)
    ]
    assert cases, pattern
    return pytest.mark.parametrize(
        ("release_directory", "name"), cases, indirect=["release_directory"]
    )


@pytest.fixture(scope="module")
def release_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(request.param, directory)
    return directory


@pytest.fixture
def working_copy(release_directory, tmp_path, monkeypatch):
    shutil.copytree(
        release_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("models", "layers")
    )
    monkeypatch.chdir(tmp_path / "copy")


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_outputs_are_as_saved(model, path):
    stem = path.with_name(path.name.partition(".")[0])
    inputs, outputs = (
        [*np.load(f"{stem}.{suffix}.npz").values()] for suffix in ("inputs", "outputs")
    )
    assert_close(model(inputs if len(inputs) > 1 else inputs[0]), outputs, 1e-4)


@pytest.mark.every_backend
@parametrize_by_file("[ml][oa][dy]*/*.keras")
def test_models_and_layers_give_their_stored_outputs(release_directory, name):
    assert_outputs_are_as_saved(
        keras.models.load_model(release_directory / name), release_directory / name
    )


@parametrize_by_file("*.weights.h5")
def test_weights_load_into_a_model_built_with_the_defaults(release_directory, name):
    builder, path = Path(name).name.partition(".")[0], release_directory / name
    model = zoo.build_model(builder, input_shape=(12, 14, 3), classes=3, weights=path)
    assert_outputs_are_as_saved(model, path)
    renamed = zoo.with_classes(model, ["other", "classes"])
    assert isinstance(renamed.layers[1], layers.ImageScaling)
    assert renamed.layers[1].value_range == model.layers[1].value_range


@parametrize_by_file("compiled.keras")
def test_a_compiled_model_keeps_its_loss_and_optimizer(release_directory, name):
    model = keras.models.load_model(release_directory / name)
    images, labels, loss = np.load(release_directory / "compiled.npz").values()
    assert model.evaluate(images, labels, verbose=0)[0] == pytest.approx(loss, rel=1e-5)
    assert model.optimizer.iterations.numpy() == 5


@parametrize_by_file("[!f]*/metrics.json")  # The record of `folds` holds out-of-fold predictions.
def test_run_reproduces_its_recorded_scores(name, working_copy, capsys):
    assert main(["evaluate", str(Path(name).parent), "--data", "photos", "--format", "json"]) == 0
    report, record = json.loads(capsys.readouterr().out), read_json(name)
    assert report["confusion"] == record["confusion"]
    assert report["loss"] == pytest.approx(record["test_loss"], rel=1e-4)


@parametrize_by_file("interrupted-*/checkpoint*.npz")
def test_resumed_run_matches_the_uninterrupted_run(name, working_copy):
    directory = Path(name).parent
    uninterrupted = directory.name.removeprefix("interrupted-")
    arguments = read_json("commands.json")[uninterrupted].split()
    spy = mock.create_autospec(
        CheckpointCallback.on_epoch_end, side_effect=CheckpointCallback.on_epoch_end
    )
    with mock.patch.object(CheckpointCallback, "on_epoch_end", spy):
        assert main([*arguments, "--out", str(directory)]) == 0
    _, first_epoch, _ = spy.call_args_list[0].args
    assert first_epoch == 2  # Epochs 0 and 1 ended before the interruption.
    actual, expected = (read_json(Path(run, "metrics.json")) for run in (directory, uninterrupted))
    assert actual["history"]["loss"] == pytest.approx(expected["history"]["loss"], rel=1e-3)
    assert actual["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-2)


@parametrize_by_file("search/search.json")
def test_a_search_can_be_extended(name, working_copy):
    before = read_json(name)["trials"]
    assert (
        main([*read_json("commands.json")["search"].split(), "--out", "search", "--trials", "3"])
        == 0
    )
    assert read_json(name)["trials"][:-1] == before


@parametrize_by_file("exports/*.expected.npz")
def test_an_export_gives_its_stored_outputs(release_directory, name):
    stored = np.load(release_directory / name)
    exported = load_exported(release_directory / name.removesuffix(".expected.npz"))
    assert_close(training.predict(exported, stored["images"]), stored["scores"], 1e-4)
    assert exported.class_names == ["a", "b", "c"]


@parametrize_by_file("manual/*.md", ARCHIVES[-1:])
def test_manual_examples_run(release_directory, name, tmp_path, monkeypatch):
    current_pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    # test_docs.py already runs the examples that are unchanged.
    steps = set(list_example_steps(release_directory / name))
    if not any(steps <= set(list_example_steps(page)) for page in current_pages):
        monkeypatch.chdir(tmp_path)
        run_examples(release_directory / name)
