"""Keeps the data directory: within its size, and with the notes by which runs are found."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import time
from pathlib import Path

from steptop.wire import addresses
from steptop.wire.recording import Reader, RecordingError
from steptop.wire.recording.places import AUTOMATIC, COMMAND_NOTE, NAMED

# A link may only seem broken: its file can be on the disk of another host that shares this home.
_BROKEN_LINK_S = 7 * 24 * 3600


def remember(run_id: str, folder: Path, recording: Path) -> None:
    """Lets a later command find this run by name, and ``--ssh`` this steptop. Never raises."""
    data = addresses.data_dir()
    with contextlib.suppress(OSError):
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        if recording.is_file() and not (recording.parent == data and _id_in(recording) == run_id):
            (data / NAMED).mkdir(mode=0o700, exist_ok=True)
            (data / NAMED / run_id).symlink_to(recording)
    if command := shutil.which("steptop", path=os.path.dirname(sys.executable)):
        for place in (folder, data):
            with contextlib.suppress(OSError):
                _write_private(place / COMMAND_NOTE, os.fsencode(command) + b"\n")


def prune(max_bytes: int) -> list[Path]:
    """Deletes the oldest automatic recordings until the rest fit, and returns them. Never raises.

    The newest is always kept, and so is any that is still being written.
    """
    data = addresses.data_dir()
    _remove_broken_links(data / NAMED)
    found = _automatic_recordings(data)
    excess = sum(size for _, size, _ in found) - max_bytes
    deleted = []
    for _, size, path in found[:-1]:
        if excess <= 0:
            break
        with contextlib.suppress(OSError, RecordingError):
            if _may_delete(path):
                path.unlink()
                deleted.append(path)
                excess -= size
    return deleted


def _id_in(path: Path) -> str | None:
    match = AUTOMATIC.fullmatch(path.name)
    return match["id"] if match else None


def _automatic_recordings(data: Path) -> list[tuple[float, int, Path]]:
    """When each was last written, and its size. Oldest first."""
    found = []
    for path in _contents(data):
        with contextlib.suppress(OSError):
            if _id_in(path) and stat.S_ISREG((facts := path.lstat()).st_mode):
                found.append((facts.st_mtime, facts.st_size, path))
    return sorted(found)


def _may_delete(path: Path) -> bool:
    # The id is drawn at random when the run starts, so no name that a user chose can hold it.
    with Reader(path) as reader:
        return not reader.is_growing() and bool(reader.info and reader.info.id == _id_in(path))


def _remove_broken_links(folder: Path) -> None:
    for link in _contents(folder):
        with contextlib.suppress(OSError):
            if not link.exists() and time.time() - link.lstat().st_mtime > _BROKEN_LINK_S:
                link.unlink()


def _contents(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _write_private(path: Path, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "wb") as file:
        file.write(data)
