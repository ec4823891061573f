"""Atomic writes, including on file systems that cannot sync."""

import errno
import os
import stat

import pytest

from coshkeras.utils.io import write_atomically, write_json


def make_failing_call(code):
    def raise_error(*_, **__):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES])
def test_write_succeeds_where_sync_is_unsupported(code, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_failing_call(code))
    write_json(tmp_path / "value.json", 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1\n"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_failed_sync_names_the_file_and_keeps_the_old_one(code, tmp_path, monkeypatch):
    write_json(tmp_path / "value.json", 1)
    monkeypatch.setattr(os, "fsync", make_failing_call(code))
    with pytest.raises(OSError, match=rf"{os.strerror(code)}.*value\.json"):
        write_json(tmp_path / "value.json", 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1\n"]


def test_directory_is_replaced_whole(tmp_path):
    for name in ("old.txt", "new.txt"):
        with write_atomically(tmp_path / "model") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "new.txt"]


def test_temporary_directory_has_default_permissions(tmp_path):
    """On Windows, the written file inherits them."""
    (tmp_path / "default").mkdir()
    expected = stat.S_IMODE((tmp_path / "default").stat().st_mode)
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.touch()
        assert stat.S_IMODE(temporary_path.parent.stat().st_mode) == expected
