"""No run is lost: to another command, to an overwrite, or to a crash."""

import errno
import itertools
import json
import os
import shutil
import stat
import zipfile
from pathlib import Path

import pytest
from support import ROOT, make_stripes, make_stripes_dataset, write_class_directories

from coshkeras.cli import main
from coshkeras.runs.directory import lock_run_directory
from coshkeras.training import Recipe, train
from coshkeras.training.checkpoints import CheckpointCallback
from coshkeras.tuning import tune
from coshkeras.utils.io import DirectoryInUseError
from coshkeras.utils.outputs import MANIFEST_FILE, list_output_files

DATA, SMALL_MODEL = make_stripes_dataset(30), {"hidden_size": 2}
RESULT_FILES = [
    "confusion.png",
    "curves.png",
    "metrics.json",
    "mistakes.png",
    "model.keras",
    "predictions.csv",
    "report.html",
]
SEARCH_FILES = ["search.json", "search.next.json", "trials.csv", "trials.png"]


def train_model(out, **options):
    return train("mlp", DATA, Recipe(epochs=3), out=out, arguments=SMALL_MODEL, **options)


def run_search(out, **options):
    return tune("mlp", DATA, out, trials=1, epochs=1, arguments=SMALL_MODEL, **options)


def write_result(directory, names=RESULT_FILES, text="result"):
    with lock_run_directory(directory, overwrite=True) as run_directory:
        run_directory.check_run_settings({}, None)
        with run_directory.replace_result() as staging_path:
            for name in names:
                (staging_path / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def interrupt(monkeypatch):
    """Call a function, interrupt it after its first checkpoint, and list the later epochs."""
    save_checkpoint, epochs = CheckpointCallback.on_epoch_end, []

    def save_and_interrupt(self, epoch, logs):
        save_checkpoint(self, epoch, logs)
        if self.path:
            raise KeyboardInterrupt

    def record_epoch(self, epoch, logs):
        epochs.append(epoch)
        save_checkpoint(self, epoch, logs)

    def call_until_checkpoint(function, *args, **options):
        monkeypatch.setattr(CheckpointCallback, "on_epoch_end", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            function(*args, **options)
        monkeypatch.setattr(CheckpointCallback, "on_epoch_end", record_epoch)
        return epochs

    return call_until_checkpoint


def test_a_locked_directory_is_not_modified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with lock_run_directory("runs/mlp", overwrite=False):
        for function in (train_model, run_search):
            with pytest.raises(DirectoryInUseError, match="Another run is using"):
                function("runs/mlp", overwrite=True)
        assert main(["train", "--model", "mlp", "--epochs", "1", "--train-size", "20"]) == 0
    assert [path.parent.name for path in tmp_path.glob("runs/*/*.keras")] == ["mlp-2"]


@pytest.mark.parametrize("function", [train_model, run_search])
def test_an_interrupted_overwrite_keeps_the_old_result_and_resumes(function, tmp_path, interrupt):
    run_search(tmp_path)
    old = read_files(tmp_path)
    epochs = interrupt(function, tmp_path, seed=1, overwrite=True)
    assert old.items() < read_files(tmp_path).items()
    with pytest.raises(DirectoryInUseError):
        run_search(tmp_path)

    function(tmp_path, seed=1, overwrite=True)
    assert epochs == [1, 2]
    new = read_files(tmp_path)
    assert json.loads(new["metrics.json"])["seed"] == 1
    if function is run_search:
        assert new.keys() == old.keys()
        assert json.loads(new["search.json"])["settings"]["seed"] == 1
    else:
        assert old.keys() - new.keys() == {"search.json", "trials.csv", "trials.png"}


def test_a_search_never_replaces_another_run(tmp_path, interrupt):
    train_model(tmp_path / "finished")
    interrupt(run_search, tmp_path / "search")
    shutil.copy(tmp_path / "search/search.json", tmp_path / "finished")
    interrupt(train_model, tmp_path / "interrupted")
    for name in ("finished", "interrupted"):
        before = read_files(tmp_path / name)
        with pytest.raises(DirectoryInUseError, match="run"):
            run_search(tmp_path / name)
        assert read_files(tmp_path / name) == before
    with pytest.raises(DirectoryInUseError, match="holds a search"):
        train_model(tmp_path / "search")


def test_a_crash_at_any_moment_leaves_one_complete_result(tmp_path, monkeypatch):
    """A copy of the directory before each change simulates a power failure at that point."""
    names, directory, snapshots = (
        ["curves.png", "metrics.json", "model.keras"],
        tmp_path / "run",
        [],
    )

    def copy_before(change):
        def copy_and_change(*args, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return change(*args, **options)

        return copy_and_change

    write_result(directory, names, "old")
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copy_before(getattr(Path, name)))
        write_result(directory, names, "new")
    results = []
    for copy in snapshots:
        if (copy / "metrics.json").exists():
            assert len({(copy / name).read_text() for name in names}) == 1
        with lock_run_directory(copy, overwrite=False):
            results.append({(copy / name).read_text() for name in names})
        assert sorted(os.listdir(copy)) == [MANIFEST_FILE, *names]
    assert [key for key, _ in itertools.groupby(results)] == [{"old"}, {"new"}]


def test_files_are_synced_before_they_are_renamed(tmp_path, monkeypatch):
    synced, replace = set(), Path.replace
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino))
    renamed = []
    monkeypatch.setattr(
        Path, "replace", lambda a, b: renamed.append(a.stat().st_ino in synced) or replace(a, b)
    )
    train_model(tmp_path)
    assert set(renamed) == {True}


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_truncated_checkpoint_restarts_the_run(fraction, tmp_path, interrupt):
    epochs = interrupt(train_model, tmp_path)
    content = (tmp_path / "checkpoint.npz").read_bytes()
    (tmp_path / "checkpoint.npz").write_bytes(content[: int(fraction * len(content))])
    train_model(tmp_path)
    assert epochs == [0, 1, 2]


def test_paths_that_are_not_utf_8(tmp_path):
    directory = write_class_directories(tmp_path / os.fsdecode(b"caf\xe9"), make_stripes(30))
    options = [
        "--data",
        str(directory),
        "--out",
        f"{directory}-run",
        "--model",
        "mlp",
        "--epochs",
        "1",
    ]
    assert main(["train", *options]) == 0
    assert json.loads(Path(f"{directory}-run/metrics.json").read_bytes())["source"] == str(
        directory
    )
    assert main(["predict", f"{directory}-run", str(directory), "--format", "csv"]) == 0


@pytest.mark.parametrize("name", [*RESULT_FILES, "checkpoint.npz", *SEARCH_FILES])
def test_a_users_file_is_refused_before_training(name, tmp_path):
    (tmp_path / name).write_text("mine")
    for function in [run_search] if name in SEARCH_FILES else [run_search, train_model]:
        with pytest.raises(DirectoryInUseError, match=f"did not write.*: {name}"):
            function(tmp_path, overwrite=True)
    assert read_files(tmp_path) == {name: b"mine"}


def test_a_run_keeps_the_users_other_files(tmp_path):
    names = [*SEARCH_FILES, ".lock", ".finished/metrics.json", ".partial-results/table.csv"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    write_result(tmp_path)
    write_result(tmp_path)
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}
    assert list_output_files(tmp_path) == set(RESULT_FILES)


def test_an_edited_output_is_never_replaced_or_deleted(tmp_path):
    write_result(tmp_path, [*RESULT_FILES, "trials.csv", "trials.png"])
    (tmp_path / "trials.csv").write_text("annotated")
    write_result(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("trials.*")] == ["annotated"]

    # This edit is made during training, after the first check.
    with lock_run_directory(tmp_path, overwrite=True) as run_directory:
        (tmp_path / "predictions.csv").write_text("annotated")
        with pytest.raises(DirectoryInUseError), run_directory.replace_result() as staging_path:
            for name in RESULT_FILES:
                (staging_path / name).write_text("new")
    assert {(tmp_path / name).read_text() for name in RESULT_FILES} == {"result", "annotated"}


@pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/saved/*.zip")), ids=lambda path: path.stem
)
def test_output_of_earlier_releases_is_recognized(archive, tmp_path):
    with zipfile.ZipFile(archive) as file:
        prefixes = "run/", "search/", "interrupted-"
        file.extractall(tmp_path, [name for name in file.namelist() if name.startswith(prefixes)])
    assert len(os.listdir(tmp_path)) >= 6
    for directory in tmp_path.iterdir():
        assert list_output_files(directory) == set(os.listdir(directory))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_or_directory_sync(code, tmp_path, monkeypatch):
    def fail_to_lock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_to_lock)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    with lock_run_directory(tmp_path, overwrite=True), pytest.raises(DirectoryInUseError):
        write_result(tmp_path)
    write_result(tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted([MANIFEST_FILE, *RESULT_FILES])
