"""The progress bars of `Client.join` and `Client.run_epoch`."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator

import rich
import rich.console
import rich.live
import rich.progress
import rich.progress_bar
import rich.table

from psclient import background
from psclient.core.scheduler.state import JoinWait
from psclient.data.epochs.totals import ProgressFn

_FRAME_SECONDS = 0.1  # between two drawings of a bar
_LINE_SECONDS = 10.0  # between two plain lines, when stderr is not a terminal


@contextlib.contextmanager
def join_progress(join: JoinWait) -> Iterator[None]:
    """Shows on stderr how many closures of a `join` have ended, while the block runs.

    A terminal or a notebook gets a bar. Anything else, such as a log file, gets a plain line every
    so often.
    """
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
            stack.enter_context(_redrawn(console, bar))
        else:
            printer = background.thread("progress", print_lines)
            printer.start()
            stack.callback(printer.join)
            stack.callback(ended.set)
        yield


@contextlib.contextmanager
def epoch_progress(progress: bool | ProgressFn | None) -> Iterator[ProgressFn | None]:
    """Turns the `progress` argument of `run_epoch` into a function to call, or `None`.

    For `True`, that function updates a bar on stdout, which is shown while the block runs.
    """
    if callable(progress) or progress is None or progress is False:
        yield progress or None
        return
    if progress is not True:
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")
    bar = rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        "{task.completed:,}/{task.total:,} shards, {task.fields[batches]:,} batches",
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    row = bar.add_task("", total=1, batches=0, visible=False)
    with _redrawn(rich.get_console(), bar.get_renderable):
        yield lambda now: bar.update(
            row,
            description=f"Epoch {now.epoch + 1}",
            completed=now.finished_shards,
            total=now.shards,
            batches=now.batches,
            visible=True,
        )


@contextlib.contextmanager
def _redrawn(
    console: rich.console.Console, draw: Callable[[], rich.console.RenderableType]
) -> Iterator[None]:
    """Keeps what `draw` returns up to date on `console`, while the block runs.

    If the console is neither a terminal nor a notebook, it is drawn only once, at the end.
    """
    rate = 1 / _FRAME_SECONDS
    try:
        with rich.live.Live(console=console, get_renderable=draw, refresh_per_second=rate):
            yield
    finally:
        if not console.is_terminal and not console.is_jupyter:
            console.line()  # rich ends the last drawing with a newline only on a terminal
