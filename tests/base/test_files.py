"""Saving ignores a file manager's own files, spares everything else, and names the true cause of a failure."""

import errno
import os
from pathlib import Path

import pytest

from wide_stoch_pac.base.files import write_file, write_folder


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini", "Desktop.ini", "._a", ".directory"])
def test_system_files_block_neither_saving_nor_overwriting(tmp_path, name):
    folder = tmp_path / "run"
    folder.mkdir()
    for content, overwrite in [(b"first", False), (b"second", True)]:
        (folder / name).write_bytes(b"")
        write_folder(folder, {"a": content}, overwrite)
        assert (folder / "a").read_bytes() == content


@pytest.mark.parametrize("name", [".env", "notes.db", "._work/notes.txt"])
def test_other_hidden_files_are_spared(tmp_path, name):
    precious = tmp_path / "run" / name
    precious.parent.mkdir(parents=True)
    precious.write_text("mine")
    with pytest.raises(FileExistsError, match="no part of a run"):
        write_folder(tmp_path / "run", {"a": b""}, overwrite=True)
    assert precious.read_text() == "mine"


@pytest.mark.parametrize("write", [lambda to: write_file(to, b"x"), lambda to: write_folder(to, {"a": b"x"}, False)])
def test_a_full_disk_names_the_destination(tmp_path, monkeypatch, write):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError) as caught:
        write(tmp_path / "out")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path / "out"))
    assert not os.listdir(tmp_path)


def test_the_loser_of_a_race_says_so_and_leaves_the_winner_alone(tmp_path, monkeypatch):
    rename = Path.rename

    def beaten(draft, folder):
        monkeypatch.undo()
        write_folder(folder, {"a": b"winner"}, overwrite=False)
        return rename(draft, folder)

    monkeypatch.setattr(Path, "rename", beaten)
    with pytest.raises(FileExistsError, match="another process"):
        write_folder(tmp_path / "run", {"a": b"loser"}, overwrite=False)
    assert (tmp_path / "run" / "a").read_bytes() == b"winner" and os.listdir(tmp_path) == ["run"]
