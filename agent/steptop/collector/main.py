"""The collector process. ``launch.start`` starts it, with its configuration in the environment."""

from __future__ import annotations

import gc
import json
import os
import signal
import threading
from pathlib import Path

import msgspec

from steptop.collector.loop import Collector
from steptop.debug_log import log
from steptop.protocol import control
from steptop.recording import retention
from steptop.system import registry

TIDYING_S = 2.0  # how long a very short run waits to say what was deleted
# Marks become many short-lived objects without cycles, which Python would search again and again.
OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    config = msgspec.convert(
        json.loads(os.environ.pop(control.CONFIG_VARIABLE)), control.CollectorConfig
    )
    config = msgspec.structs.replace(config, umask=os.umask(0o077))
    log.info("collecting run %s of %s into %s", config.id, config.command, config.recording)
    try:
        collector = Collector(config)
        gc.freeze()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        # A scheduler may signal every process of a job, whose end is still to be recorded.
        for number in control.HELD_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: collector.terminate())
        signal.signal(signal.SIGCONT, lambda *_: collector.resume())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, control.HELD_SIGNALS)
        # In a thread, because the data directory may lie on a slow or stalled disk.
        tidying = threading.Thread(target=_tidy, args=(config, collector), daemon=True)
        tidying.start()
        collector.run(before_end=lambda: tidying.join(TIDYING_S))
    finally:
        registry.remove_folder(Path(config.folder))
    os._exit(0)  # sooner than an orderly exit, and a sensor's thread may be stuck in a driver


def _tidy(config: control.CollectorConfig, collector: Collector) -> None:
    retention.remember(config.id, Path(config.folder), Path(config.recording))
    retention.tidy(config.cwd, config.max_recordings_bytes, collector.notice)
    registry.remove_stale_folders()
