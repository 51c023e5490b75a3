"""Showing how far a `join` has got."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Iterator

import rich.console
import rich.live
import rich.progress_bar
import rich.table

from psclient.core.scheduler.state import JoinWait

_FRAME_SECONDS = 0.1
_LINE_SECONDS = 10.0


@contextlib.contextmanager
def shown(join: JoinWait) -> Iterator[None]:
    """A bar on a terminal, and elsewhere a plain line every so often. Both go to stderr."""
    console, ended = rich.console.Console(stderr=True), threading.Event()
    total, began = join.remaining, time.monotonic()

    def line() -> str:
        left, seconds = join.remaining, time.monotonic() - began
        rate = (total - left) / max(seconds, 1e-9)
        eta = datetime.timedelta(seconds=round(left / rate)) if rate else "unknown time"
        tail = f"{eta} left" if left else f"done in {seconds:,.1f} s"
        return f"{total - left:,}/{total:,} closures, {rate:,.1f} a second, {tail}"

    def bar() -> rich.table.Table:
        row = rich.table.Table.grid(padding=(0, 1))
        row.add_row(rich.progress_bar.ProgressBar(total, total - join.remaining, 30), line())
        return row

    def print_lines() -> None:
        pause = 1.0
        while not ended.wait(pause):
            console.out(line(), highlight=False)
            pause = _LINE_SECONDS
        console.out(line(), highlight=False)

    with contextlib.ExitStack() as stack:
        if console.is_terminal or console.is_jupyter:
            live = rich.live.Live(
                console=console, get_renderable=bar, refresh_per_second=1 / _FRAME_SECONDS
            )
            stack.enter_context(live)
        else:
            printer = threading.Thread(target=print_lines, name="psclient-progress", daemon=True)
            printer.start()
            stack.callback(printer.join)
            stack.callback(ended.set)
        yield
