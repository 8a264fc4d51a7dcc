"""The runs of this host: those that are live, and the recordings in and named from the data
directory."""

from __future__ import annotations

import contextlib
import difflib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from steptop.protocol.masking import mask_arguments
from steptop.recording import Reader, RecordingError
from steptop.recording.names import NAMED
from steptop.system import paths, registry
from steptop_tui.sources.base import SourceError

LATEST = "\0latest"  # in place of a name: the live run, or else the latest
_SHORTEST_ID = 4
_SAME_JOB_S = 600  # the hosts of a job start within this time, even by clocks that disagree


class FoundRun(Struct):
    """A row of ``steptop list``. None is unknown."""

    id: str
    name: str
    status: str  # as in the report
    started_at: float
    host: str
    recording: str | None = None
    size: int | None = None  # bytes
    duration_s: float | None = None
    steps: int | None = None  # of the first rank
    exit_code: int | None = None
    job_id: str | None = None
    command: list[str] = []
    cwd: str | None = None


class Several(SourceError):
    """More than one live run could be meant."""

    def __init__(self, runs: list[FoundRun]) -> None:
        names = ", ".join(f"{run.id} ({run.name})" for run in runs)
        super().__init__(f"{len(runs)} runs are live; name one: {names}")
        self.runs = runs


def list_runs() -> list[FoundRun]:
    """Oldest first."""
    runs = {run.id: run for path in _recordings() if (run := _describe(path))}
    for live in registry.live_runs():
        bare = FoundRun(live.id, live.name, "running", live.started_at, socket.gethostname())
        runs[live.id] = runs.get(live.id) or _describe(live.recording) or bare
    return sorted(runs.values(), key=lambda run: run.started_at)


def find(wanted: str | None, job_id: str | None = None) -> registry.LiveRun | Path:
    """A file, or a run by its id or name; by default, the run that is live.

    A name means its live run, or else its latest. ``job_id`` settles a choice between live ones.
    """
    may_have_ended, wanted = bool(wanted), None if wanted == LATEST else wanted
    if wanted and _is_path(wanted):
        return Path(os.path.expanduser(wanted))
    live = {run.id: run for run in registry.live_runs()}
    if wanted in live:
        return live[wanted]
    known = list_runs()
    runs = _matching(known, wanted)
    running = [run for run in runs if run.status == "running"]
    running = [run for run in running if job_id and run.job_id == job_id] or running
    running = [run for run in running if not _has_own_part(run, running)]
    if len(running) > 1:
        raise Several(running)
    if not running and not (may_have_ended and runs):
        raise SourceError(_not_found(wanted, known))
    run = running[0] if running else _own_part(runs[-1], runs)
    return live.get(run.id) or Path(run.recording or os.devnull)


def find_recording(wanted: str) -> Path:
    """The file of a run that is named by its path, id or name."""
    found = find(wanted)
    if isinstance(found, Path):
        return found
    if not found.recording.is_file():
        raise SourceError(f"{wanted} is live, but has no recording")
    return found.recording


def _is_path(wanted: str) -> bool:
    """A run is named after its script, which is often in the working directory too."""
    path = os.path.expanduser(wanted)
    if wanted.endswith(paths.RECORDING_SUFFIX):
        return True
    if not (os.path.lexists(path) or os.sep in wanted):
        return False
    with contextlib.suppress(RecordingError), Reader(path):
        return True
    return not _matching(list_runs(), wanted)


def _matching(runs: list[FoundRun], wanted: str | None) -> list[FoundRun]:
    if not wanted:
        return runs
    return (
        [run for run in runs if run.id == wanted]
        or [run for run in runs if wanted in (run.name, run.name.removesuffix(".py"))]
        or [run for run in runs if len(wanted) >= _SHORTEST_ID and run.id.startswith(wanted)]
    )


def _own_part(run: FoundRun, runs: list[FoundRun]) -> FoundRun:
    """Hosts that share a home directory see each other's recordings of a job."""
    here = socket.gethostname()
    if run.host == here or run.job_id is None:
        return run
    parts = (part for part in reversed(runs) if (part.host, part.job_id) == (here, run.job_id))
    return next((p for p in parts if abs(p.started_at - run.started_at) < _SAME_JOB_S), run)


def _has_own_part(run: FoundRun, runs: list[FoundRun]) -> bool:
    return _own_part(run, runs) is not run


def _not_found(wanted: str | None, known: list[FoundRun]) -> str:
    hint = ""
    if not known and (users := _other_users()):
        hint = f"; for another user's job, be that user, as by `docker exec -i -u {users[0]} NAME`"
    if wanted:
        close = difflib.get_close_matches(wanted, {run.name for run in known} - {wanted}, n=1)
        then = f"did you mean {close[0]!r}?" if close else "`steptop list` shows the runs"
        return f"there is no file or run named {wanted!r}; {then}{hint}"
    if known:
        return f"no run is live; the latest was {known[-1].name}: `steptop replay {known[-1].id}`"
    return f"no run is live; start one with `steptop run train.py`, or try `steptop demo`{hint}"


def _other_users() -> list[str]:
    """Those who have used steptop here, by the names of their directories for sockets."""
    own = paths.wanted_runtime_dir()
    if own.name != f"steptop-{os.getuid()}":
        return []
    names = (path.name.removeprefix("steptop-") for path in own.parent.glob("steptop-*"))
    return sorted(name for name in names if name.isdecimal() and int(name) != os.getuid())


def _recordings() -> Iterator[Path]:
    data = paths.data_dir()
    with contextlib.suppress(OSError):
        yield from data.glob(f"*{paths.RECORDING_SUFFIX}")
    with contextlib.suppress(OSError):
        yield from (Path(os.path.realpath(link)) for link in (data / NAMED).iterdir())


def _describe(path: Path) -> FoundRun | None:
    """From the two ends of the file alone."""
    with contextlib.suppress(RecordingError), Reader(path) as reader:
        growing = reader.is_growing()
        if (info := reader.info) is None:
            return None
        status = "running" if growing else "truncated"
        run = FoundRun(info.id, info.name, status, info.started_at, info.host, str(path))
        run.size, run.job_id = reader.stat().st_size, info.job_id
        run.command, run.cwd = mask_arguments(info.command), info.cwd
        if closed := reader.closing():
            at_us, closing = closed
            run.duration_s, run.steps = at_us / 1e6, closing.steps
            if closing.ended:
                run.status, run.exit_code = closing.ended.status, closing.ended.exit_code
        elif (last_us := reader.last_us()) is not None:
            run.duration_s = last_us / 1e6
        return run
    return None
