"""Makes docs/screen.svg: the real app, watching a real run of one of the demos.

python docs/screenshot.py
"""

import asyncio
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.segment import Segment, Segments
from rich.terminal_theme import TerminalTheme

from steptop.wire.addresses import live_runs
from steptop_tui.app import WatchApp
from steptop_tui.display import DisplayOptions
from steptop_tui.sources import open_live
from steptop_tui.sources.player import Player

DEMO = "starved"
STEPS = 60
SIZE = (120, 36)
TIMEOUT_S = 120
PICTURE = Path(__file__).with_name("screen.svg")
THEME = TerminalTheme((16, 20, 24), (220, 223, 228), [(0, 0, 0)] * 8)


async def until(job, holds):
    deadline = time.monotonic() + TIMEOUT_S
    while not holds():
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The {DEMO} demo did not get far enough for a picture.")
        await asyncio.sleep(0.1)


async def capture(job):
    await until(job, live_runs)
    with contextlib.closing(open_live(live_runs()[0])) as source:
        app = WatchApp(Player(source), DisplayOptions())
        async with app.run_test(size=SIZE):
            controls = app.controls
            await until(
                job, lambda: controls.frame.run.steps >= STEPS and controls.frame.run.findings
            )
            return [app.canvas.render_line(y) for y in range(SIZE[1])]


def as_svg(lines):
    console = Console(width=SIZE[0], file=io.StringIO(), record=True, color_system="truecolor")
    console.print(Segments([one for line in lines for one in (*line, Segment.line())]), end="")
    svg = console.export_svg(title=f"steptop demo {DEMO}", theme=THEME, unique_id="screen")
    svg = re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)  # nothing is fetched
    svg = svg.replace("Fira Code,", "Menlo, DejaVu Sans Mono, Consolas,")
    return re.sub(
        r'<text ([^>]*?) x="([\d.]+)" (y="[\d.]+") textLength="([\d.]+)"[^>]*>(.*?)</text>',
        pin,
        svg,
    )


def pin(match):
    """Puts each braille or block character in its cell, since fonts disagree on their widths."""
    attributes, left, y, length, text = match.groups()
    characters = re.findall(r"&#?\w+;|.", text)
    if not re.search("[\u2580-\u28ff]", text):
        return match[0]
    pitch = float(length) / len(characters)
    cells = (
        f'<tspan x="{float(left) + n * pitch:.0f}">{c}</tspan>' for n, c in enumerate(characters)
    )
    return f"<text {attributes} {y}>{''.join(cells)}</text>"


def main():
    with tempfile.TemporaryDirectory(prefix="st-", dir="/tmp") as folder:
        os.environ.pop("NO_COLOR", None)
        os.environ.update(
            STEPTOP_RUNTIME_DIR=folder, STEPTOP_DATA_DIR=f"{folder}/data", COLORTERM="truecolor"
        )
        command = [sys.executable, "-m", "steptop_tui", "demo", DEMO, "--headless"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            try:
                lines = asyncio.run(capture(job))
            finally:
                job.send_signal(signal.SIGINT)
    PICTURE.write_text(as_svg(lines), encoding="utf-8")
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
