"""Which rank this process is, and what it runs on."""

from __future__ import annotations

import os
import platform
from contextlib import suppress

import torch

from steptop.protocol.entries import RankInfo
from steptop.system import launchers
from steptop.system.launchers import number


def describe(info: RankInfo) -> bool:
    """Brings ``info`` up to date. True if something gave the process a rank."""
    info.pid, info.python, info.torch = (
        os.getpid(),
        platform.python_version(),
        str(torch.__version__),
    )
    info.sharing_strategy = torch.multiprocessing.get_sharing_strategy()
    info.rocm = bool(torch.version.hip)
    if found := place():
        info.rank, info.world_size = found
    return found is not None


def communicates() -> bool:
    """Whether torch.distributed joins it to other ranks."""
    with suppress(RuntimeError, ValueError):  # the process group may be going just now
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_world_size() > 1
    return False


def place() -> tuple[int, int] | None:
    """Its rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    # In order of trust: torchrun and mpirun inside an srun task inherit its variables.
    for rank, size in (
        ("RANK", number(os.environ, "WORLD_SIZE") or 1),
        *((rank, number(os.environ, size)) for rank, size in launchers.MPI),
        ("SLURM_PROCID", launchers.slurm_tasks(os.environ)),
        ("LOCAL_RANK", number(os.environ, "WORLD_SIZE") or 1),
    ):
        # The only task of a step may go on to start ranks of its own.
        if os.environ.get(rank, "").isdecimal() and (size > 1 or rank in ("RANK", "LOCAL_RANK")):
            return int(os.environ[rank]), size
    return None
