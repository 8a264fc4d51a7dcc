"""Runs a job on this process's own streams, and speaks on standard error only."""

from __future__ import annotations

import os
import subprocess

from steptop.launch import LaunchError
from steptop.launch.cluster import Placement
from steptop.launch.job import JobCommand, ending, watched_environment
from steptop.launch.link import CollectorLink, print_notice, write_error
from steptop.launch.signals import SignalForwarder


def run(job: JobCommand, link: CollectorLink | None, placement: Placement) -> int:
    """The job's return code, negative for a signal. Without a link it runs unwatched."""
    relay = SignalForwarder()
    environment = watched_environment(os.environ, link.locator) if link else None
    try:
        # Descriptors that we inherited are the job's: `train.py <(zcat data.gz)`.
        process = subprocess.Popen(job.argv, env=environment, close_fds=False)
    except OSError as error:
        if link:
            link.abandon()
        raise LaunchError(f"cannot run {job.argv[0]}: {error.strerror}") from None
    relay.serve(process)
    if link:
        link.join(process.pid, placement)
        link.listen(print_notice, ring=True)
    returncode = process.wait()
    if link:
        link.send(ending(returncode))
    relay.close(returncode)
    if link:
        link.wait_until_done(print_notice)
        write_error(link.closing_text())
    return returncode
