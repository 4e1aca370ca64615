"""Writing files on other systems, which are emulated, and at paths that cannot be used."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest

import hushgrad as hg
from hushgrad import files

FULL_SYNC = 51  # macOS's number for F_FULLFSYNC.


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def failing_on_folders(code):
    def fsync(descriptor):
        if is_folder(descriptor):
            raise OSError(code, os.strerror(code))

    return fsync


def refused_at_first(function, times):
    """`function`, but refused the first few times, as Windows refuses a file that another process has open."""
    refusals = iter(range(times))

    def call(*arguments, **keywords):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return function(*arguments, **keywords)

    return call


def test_a_file_system_that_cannot_sync_folders_is_usable_but_a_failing_disk_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_on_folders(errno.EINVAL))
    files.replace_text(tmp_path / "file", "text")
    with files.staged_run_folder(tmp_path / "run", overwrite=False):
        pass
    assert (tmp_path / "file").read_text() == "text"
    assert (tmp_path / "run" / "release").is_dir()
    monkeypatch.setattr(os, "fsync", failing_on_folders(errno.EIO))
    with pytest.raises(hg.OutputError, match="Input/output"):
        files.replace_text(tmp_path / "file", "text")


@pytest.mark.parametrize("supported", [True, False])
def test_on_macos_a_ledger_and_its_folder_are_flushed_to_the_drive(tmp_path, monkeypatch, supported):
    synced = []

    def control(descriptor, command):
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        synced.append((command, is_folder(descriptor)))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_SYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(("fsync", is_folder(descriptor))))
    hg.Ledger(tmp_path / "ledger.json", epsilon=1, delta=1e-6)
    how = FULL_SYNC if supported else "fsync"
    assert synced == [(how, False), (how, True)]


def test_on_windows_an_owner_only_file_is_made_in_an_owner_only_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WINDOWS", True)
    with files.replacing(tmp_path / "secret", mode=0o600) as file:
        assert Path(file.name).parent != tmp_path
        assert stat.S_IMODE(Path(file.name).parent.stat().st_mode) == 0o700
    assert [path.name for path in tmp_path.iterdir()] == ["secret"]


def test_on_windows_readers_and_writers_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WINDOWS", True)
    monkeypatch.setattr(os, "replace", refused_at_first(os.replace, 3))
    hg.Ledger(tmp_path / "ledger.json", epsilon=1, delta=1e-6)
    monkeypatch.setattr(Path, "read_text", refused_at_first(Path.read_text, 3))
    assert hg.Ledger(tmp_path / "ledger.json").epsilon == 1
    monkeypatch.setattr(files, "_MAX_BUSY_SECONDS", 0.02)
    monkeypatch.setattr(os, "replace", refused_at_first(os.replace, 1000))
    with pytest.raises(hg.OutputError, match="denied"):
        files.replace_text(tmp_path / "file", "text")


@pytest.mark.parametrize("name", ["x" * 300, f"missing/{'x' * 300}/out", "file/out", "loop/out"], ids=lambda n: n[:9])
@pytest.mark.parametrize(
    "use",
    [
        lambda path: files.check_run_folder(path, overwrite=False),
        lambda path: files.check_new_file(path, overwrite=False),
        lambda path: files.replace_text(path, "text"),
        lambda path: hg.Ledger(path, epsilon=1, delta=1e-6),
    ],
)
def test_a_path_that_the_system_refuses_is_named(tmp_path, use, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises((hg.OutputError, hg.DataError), match=tmp_path.name):
        use(tmp_path / name)
