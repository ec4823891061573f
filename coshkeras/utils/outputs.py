"""Telling the files that coshkeras wrote from a user's files.

Only the former may be replaced or deleted, and only the latter are read as data. An output
directory has a manifest of file names and hashes. Files that change during a run (checkpoints and
trial logs), and those of a directory without a manifest, are recognized by their content.
"""

import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from coshkeras.utils.io import DirectoryInUseError, write_json

MANIFEST_FILE = ".coshkeras.json"
_HEADER_BYTES = 2**20
# Each file name pattern, with the regular expression that our file's header matches.
_SIGNATURES = {
    "checkpoint*.npz": rb"PK.{28}progress\.npy|\Z",
    "search*.json": rb'{\s*"format": \d+,\s*"settings"',
    "metrics.json": rb'.*"versions": {\s*"coshkeras"',
    "trials.csv": rb"trial,score,status,epochs,seconds",
    "predictions.csv": rb"\xef\xbb\xbffile,true_class,predicted_class,confidence",
    "report.html": rb'.{,256}<meta name="generator" content="coshkeras">',
    "[0-9]*-evidence.png": rb"\x89PNG.{,64}Matplotlib",
}
# Files without a signature, listed under the file that is always written with them.
_COMPANIONS = {
    "metrics.json": ("model.keras", "curves.png", "confusion.png"),
    "trials.csv": ("trials.png",),
    "predictions.csv": ("mistakes.png",),
}


def list_output_files(directory: Path) -> set[str]:
    """Return the names of the files directly in `directory` that coshkeras wrote."""
    names = set(os.listdir(directory) if directory.is_dir() else ())
    recorded = set(read_json_object(directory / MANIFEST_FILE))
    recognized = {
        name
        for pattern, signature in _SIGNATURES.items()
        for name in fnmatch.filter(names - (recorded - _COMPANIONS.keys()), pattern)
        if _has_signature(directory / name, signature)
    }
    companions = (_COMPANIONS.get(name, ()) for name in recognized)
    return names & recorded.union(recognized, *companions)


def select_replaceable(directory: Path, names: Collection[str]) -> set[str]:
    """Return those of `names` that coshkeras wrote in `directory`, and that are unchanged."""
    manifest = read_json_object(directory / MANIFEST_FILE)
    return {
        name
        for name in list_output_files(directory).intersection(names)
        if not manifest.get(name) or manifest[name] == _hash_file(directory / name)
    }


def check_replaceable(directory: Path, names: Collection[str]) -> None:
    """Check that writing `names` in `directory` would replace none of the user's files.

    Raises:
        DirectoryInUseError: If one exists that coshkeras did not write, or that was edited.
    """
    existing = {name for name in names if os.path.lexists(directory / name)}
    if conflicts := sorted(existing - select_replaceable(directory, existing)):
        raise DirectoryInUseError(
            f"Cannot write to {directory}: that would replace files that coshkeras did not write, "
            f"or that were edited since: {', '.join(conflicts)}. Move them, or choose another "
            "directory."
        )


@contextmanager
def record_outputs(directory: Path, names: Collection[str]) -> Iterator[None]:
    """Run `check_replaceable`, and add the files `names` that the block writes to the manifest."""
    check_replaceable(directory, names)
    manifest_path = directory / MANIFEST_FILE
    # The names are listed first, without hashes, in case the process is killed inside the block.
    manifest = read_json_object(manifest_path) | dict.fromkeys(names)
    write_json(manifest_path, manifest)
    try:
        yield
    finally:
        hashes = {
            name: digest or _hash_file(directory / name)
            for name, digest in manifest.items()
            if (directory / name).is_file()
        }
        write_json(manifest_path, hashes)


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or invalid."""
    try:
        value = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _has_signature(path: Path, signature: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(signature, file.read(_HEADER_BYTES), re.DOTALL))
    return False


def _hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
