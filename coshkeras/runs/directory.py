"""Locking and updating the output directory of a run or a search.

The directory holds either the previous result or the new one. A result is written to a staging
directory and committed by renaming that. Its files then move into place, `metrics.json` last. If a
crash interrupts the move, the next process that locks the directory completes it. Files that
coshkeras did not write are never replaced or deleted.
"""

import errno
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from coshkeras.utils.io import (
    FORMAT_VERSION,
    TEMPORARY_PREFIX,
    DirectoryInUseError,
    PathLike,
    sync_to_disk,
    write_atomically,
    write_json,
)
from coshkeras.utils.outputs import (
    MANIFEST_FILE,
    check_replaceable,
    list_output_files,
    read_json_object,
    record_outputs,
    select_replaceable,
)
from coshkeras.zoo.metadata import ModelMetadata

MODEL_FILE, METRICS_FILE, CHECKPOINT_FILE = "model.keras", "metrics.json", "checkpoint.npz"
PREDICTION_FILES = ("predictions.csv", "mistakes.png")
REPORT_FILE = "report.html"
# A search that will replace a result logs to the pending file until its best trial is retrained.
TRIAL_LOG_FILE, PENDING_TRIAL_LOG_FILE = "search.json", "search.next.json"
_SEARCH_FILES = (TRIAL_LOG_FILE, PENDING_TRIAL_LOG_FILE, "trials.csv", "trials.png")
_RUN_FILES = (
    MODEL_FILE,
    METRICS_FILE,
    "curves.png",
    "confusion.png",
    *PREDICTION_FILES,
    REPORT_FILE,
)
_STAGING_DIRECTORY, _FORMAT_2_STAGING_DIRECTORY = ".coshkeras-result", ".finished"
_LOCK_FILE, _SOFT_LOCK_FILE = ".coshkeras.lock", ".coshkeras.pid"


class Checkpoint(NamedTuple):
    """The description of a run that a checkpoint file stores beside the weights."""

    settings: dict[str, Any]
    history: dict[str, list[float]]
    seconds: float
    format: int = 1
    of_search: bool | None = None  # Whether the run retrains a best trial. Format 1 omits it.


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint's description as stored, or `None` if it is missing or truncated."""
    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            if archive.testzip():
                return None
            return Checkpoint(**json.loads(arrays["progress"].item()))
    except FileNotFoundError, NotADirectoryError, zipfile.BadZipFile:
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a checkpoint that this release can read.") from error


@dataclass(frozen=True)
class RunDirectory:
    """A run's output directory. Lock it with `lock_run_directory` before changing it."""

    path: Path
    overwrite: bool = False

    def find_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint of the final model, or else that of the first fold."""
        checkpoint = read_checkpoint(self.get_checkpoint_path())
        return checkpoint or read_checkpoint(self.get_checkpoint_path(fold=0))

    def get_checkpoint_path(self, fold: int | None = None) -> Path:
        return self.path / (CHECKPOINT_FILE if fold is None else f"checkpoint-fold{fold + 1}.npz")

    def delete_checkpoints(self) -> None:
        self._delete_files(*self._list_checkpoint_names())

    def contains_any(self, *names: str) -> bool:
        """Return whether coshkeras wrote any of the files `names` here."""
        return not list_output_files(self.path).isdisjoint(names)

    def check_run_settings(self, settings: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Check that a run with `settings` resumes `checkpoint` or may replace the contents.

        Args:
            settings: Everything that determines the run's result.
            checkpoint: The result of `find_checkpoint`, migrated to the current format.

        Raises:
            DirectoryInUseError: If the run would replace a user's file, or other work without
                `overwrite`.
        """
        check_replaceable(self.path, (*_RUN_FILES, *self._list_checkpoint_names()))
        resumes = checkpoint and checkpoint.settings == settings and not checkpoint.of_search
        if self.overwrite or resumes:
            return
        if self.contains_any(TRIAL_LOG_FILE, PENDING_TRIAL_LOG_FILE):
            raise self._build_conflict_error("a search")
        if checkpoint:
            raise self._build_mismatch_error("an interrupted run", checkpoint._asdict(), settings)
        if self.contains_any(MODEL_FILE, METRICS_FILE):
            raise self._build_conflict_error("a run")

    def select_trial_log(self, settings: dict[str, Any]) -> Path:
        """Return the path of the trial log that a search with `settings` resumes or creates.

        Raises:
            DirectoryInUseError: If the search would replace a user's file, or other work without
                `overwrite`.
        """
        check_replaceable(self.path, (*_RUN_FILES, *_SEARCH_FILES, CHECKPOINT_FILE))
        log_path, pending_path = self.path / TRIAL_LOG_FILE, self.path / PENDING_TRIAL_LOG_FILE
        if self._matches_trial_log(pending_path, settings):
            return pending_path
        checkpoint, has_result = self.find_checkpoint(), self.contains_any(MODEL_FILE, METRICS_FILE)
        has_plain_run = (checkpoint and checkpoint.of_search is False) or (
            has_result and "search" not in read_json_object(self.path / METRICS_FILE)
        )
        if not has_plain_run and self._matches_trial_log(log_path, settings):
            if not (self.overwrite and has_result and not checkpoint):
                return log_path
        elif not self.overwrite and (checkpoint or has_result):
            raise self._build_conflict_error("an interrupted run" if checkpoint else "a run")
        pending_path.unlink(missing_ok=True)
        if has_result:
            return pending_path
        log_path.unlink(missing_ok=True)
        return log_path

    @contextmanager
    def replace_result(self) -> Iterator[Path]:
        """Yield an empty directory whose files replace the result if the block succeeds."""
        staging_path = self.path / _STAGING_DIRECTORY
        with ExitStack() as stack:
            with write_atomically(staging_path) as temporary_path:
                temporary_path.mkdir()
                yield temporary_path
                # A longer search appends to the trial log, so the manifest holds no hash of it.
                names = set(os.listdir(temporary_path)) - {TRIAL_LOG_FILE}
                stack.enter_context(record_outputs(self.path, names))
                stack.callback(self._move_result, staging_path)  # Completes a move after Ctrl-C.
            self._move_result(staging_path)

    def _move_result(self, staging_path: Path) -> None:
        if (staging_path / METRICS_FILE).exists():
            if (staging_path / MODEL_FILE).exists():  # No file has moved yet.
                self._delete_files(METRICS_FILE, *_SEARCH_FILES)
                self.delete_checkpoints()
                sync_to_disk(self.path)
            order = {MODEL_FILE: 0, METRICS_FILE: 2}
            for path in sorted(staging_path.iterdir(), key=lambda path: order.get(path.name, 1)):
                path.replace(self.path / path.name)
                sync_to_disk(self.path)
        shutil.rmtree(staging_path, ignore_errors=True)

    def _list_checkpoint_names(self) -> list[str]:
        return [CHECKPOINT_FILE, *(path.name for path in self.path.glob("checkpoint-fold*.npz"))]

    def _delete_files(self, *names: str) -> None:
        """Delete those of `names` that coshkeras wrote."""
        for name in select_replaceable(self.path, names):
            (self.path / name).unlink()

    def _matches_trial_log(self, path: Path, settings: dict[str, Any]) -> bool:
        """Return whether `path` logs this search. Another search is an error unless `overwrite`."""
        stored = read_json_object(path)
        matches = stored.get("settings") == settings
        if matches or self.overwrite or not path.exists():
            return matches
        if not stored:
            raise self._build_conflict_error(f"a damaged {path.name}")
        raise self._build_mismatch_error("a search", stored, settings)

    def _build_conflict_error(self, contents: str) -> DirectoryInUseError:
        return DirectoryInUseError(
            f"{self.path} already holds {contents}. Choose another directory, or pass "
            "`overwrite=True` (--overwrite)."
        )

    def _build_mismatch_error(
        self, contents: str, stored: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> DirectoryInUseError:
        previous, version = stored["settings"], stored.get("format")
        changed = [
            key for key in {**settings, **previous} if previous.get(key) != settings.get(key)
        ]
        needs_format = changed == ["data"] and version != FORMAT_VERSION
        hint = f", with `load_dataset(..., format={version})` in Python" if needs_format else ""
        return self._build_conflict_error(
            f"{contents} that differs in: {', '.join(changed)}. To resume it, repeat the original "
            f"command{hint}"
        )


@contextmanager
def lock_run_directory(path: PathLike, overwrite: bool) -> Iterator[RunDirectory]:
    """Create and lock the directory `path`, and recover it from any earlier crash.

    Raises:
        DirectoryInUseError: If another process holds the lock.
    """
    directory = RunDirectory(Path(path), overwrite)
    directory.path.mkdir(parents=True, exist_ok=True)
    was_empty = not os.listdir(directory.path)
    with hold_lock(directory.path):
        if was_empty:  # Marks it as output, even if the run never saves anything.
            write_json(directory.path / MANIFEST_FILE, {})
        for temporary_path in directory.path.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(temporary_path, ignore_errors=True)
        if METRICS_FILE in list_output_files(directory.path / _FORMAT_2_STAGING_DIRECTORY):
            directory._move_result(directory.path / _FORMAT_2_STAGING_DIRECTORY)
        directory._move_result(directory.path / _STAGING_DIRECTORY)
        yield directory


@contextmanager
def hold_lock(directory: Path) -> Iterator[None]:
    """Hold the directory's lock. Raise `DirectoryInUseError` if another process has it."""
    with _acquire_lock(directory):
        try:
            yield
        finally:
            with suppress(OSError):  # On Windows, filelock removes the file instead.
                (directory / _LOCK_FILE).unlink()


def _acquire_lock(directory: Path) -> AbstractContextManager[Any]:
    try:
        try:
            return filelock.FileLock(directory / _LOCK_FILE).acquire(blocking=False)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
        # Some network file systems have no `flock`. A file with the holder's PID replaces it.
        return filelock.SoftFileLock(directory / _SOFT_LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout as error:
        raise DirectoryInUseError(
            f"Another run is using {directory}: it holds the lock {error.lock_file}. Choose "
            "another directory."
        ) from None


def find_run_directory(model_source: PathLike) -> Path:
    """Return `model_source` if it is a run directory, or else the directory that holds it."""
    path = Path(model_source)
    return path if (path / MODEL_FILE).is_file() else path.parent


def find_run_record(model_source: PathLike, metadata: ModelMetadata) -> dict[str, Any]:
    """Return the metrics.json beside a model if it describes that model's run, or else `{}`."""
    record = read_json_object(find_run_directory(model_source) / METRICS_FILE)
    match record:
        case {"data": {"test": fingerprint}, "model": builder} if metadata.provenance:
            expected = metadata.provenance.test, metadata.builder
            # The temperature tells apart runs of one architecture on the same data.
            temperature = record.get("calibration", {}).get("temperature", 1)
            is_same_run = (
                not metadata.calibration or metadata.calibration.temperature == temperature
            )
            if is_same_run and (fingerprint, builder) == expected and Path(model_source).exists():
                return record
    return {}


def read_resumable_format(path: PathLike, *, searching: bool) -> int | None:
    """Return the format version of the search or interrupted run in `path`, if there is one."""
    if searching:
        logs = (
            read_json_object(Path(path, name)) for name in (PENDING_TRIAL_LOG_FILE, TRIAL_LOG_FILE)
        )
        return next((log.get("format") for log in logs if log), None)
    checkpoint = RunDirectory(Path(path)).find_checkpoint()
    return checkpoint.format if checkpoint else None
