"""`Status`, a snapshot of what the client is doing, and the tables that it prints as."""

from __future__ import annotations

import dataclasses
import html
from dataclasses import dataclass

import rich.box
import rich.console
import rich.filesize
import rich.table
import rich.text

from psclient.observe.tables import TableStatus

_LONGEST_CELL = 60


@dataclass(frozen=True)
class WorkerStatus:
    """The state of one worker, as an entry of `Status.workers`.

    Attributes:
        address: Its "host:port".
        state: `"live"`; `"draining"` (finishing its last call); `"lost"` (not reachable now, or not
            yet); or `"waiting"` (it answers, and waits to be admitted, or for `Client.recover`).
        resources: Its GPUs, and what it was declared with.
        memory_used: The bytes of the values that it holds, and of its running call's quota.
        steps: How many steps it has finished. A closure is one step, and so is a batch of an epoch.
        rate: Steps a second, over the last 10 s.
        function: The name of what it is running, or `None`.
        last_error: Its latest error or fault, as text, or `None`.
    """

    address: str
    state: str
    resources: dict[str, float]
    memory_used: int
    steps: int
    rate: float
    function: str | None
    last_error: str | None


@dataclass(frozen=True)
class PsStatus:
    """The state of one parameter server, as an entry of `Status.ps`.

    Attributes:
        address: Its "host:port".
        state: `"live"` or `"lost"`.
        variables: How many variables, or parts of one, the strategy has placed there.
        bytes: Their size.
    """

    address: str
    state: str
    variables: int
    bytes: int


@dataclass(frozen=True)
class Timers:
    """Where the time has gone since the client began, in seconds summed over closures and threads.

    Attributes:
        tracing: The time spent tracing functions.
        queueing: The time that closures waited for dispatch.
        execution: The time that workers spent in calls.
        fetch: The time that callers spent in `fetch` and `get`.
    """

    tracing: float
    queueing: float
    execution: float
    fetch: float


@dataclass(frozen=True)
class Status:
    """A snapshot of the closures, workers and ps tasks, which `Client.status` returns.

    It prints as tables, in a terminal and in a notebook.

    Attributes:
        queued: Closures that await dispatch, including those that are `waiting`.
        waiting: Closures that wait for an argument.
        inflight: Closures in the calls that are running.
        finished: Closures that have ended with a result.
        failed: Those that have ended with an error.
        cancelled: Those that have been cancelled.
        workers: A `WorkerStatus` for each task index.
        ps: A `PsStatus` for each task index.
        timers: Where the time has gone.
        tables: A `TableStatus` for each `DynamicEmbedding`, by the layer's name.
        staleness: How many other updates a gradient has lately arrived after, on average, since its
            step read the weights. It is `None` if the store has had no gradient for a minute.
    """

    queued: int
    waiting: int
    inflight: int
    finished: int
    failed: int
    cancelled: int
    workers: dict[int, WorkerStatus]
    ps: dict[int, PsStatus]
    timers: Timers
    tables: dict[str, TableStatus] = dataclasses.field(default_factory=dict)
    staleness: float | None = None

    def __repr__(self) -> str:
        console = rich.console.Console(width=200, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            for heading, *rows in _tables(self):
                table = rich.table.Table(*heading, box=rich.box.SIMPLE_HEAD, show_edge=False)
                for row in rows:
                    table.add_row(*(rich.text.Text(_on_one_line(cell)) for cell in row))
                console.print(table, "")
        return "\n".join(map(str.rstrip, captured.get().splitlines())).rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        return "".join(
            f"<table>{line('th', heading)}{''.join(line('td', row) for row in rows)}</table>"
            for heading, *rows in _tables(self)
        )


# The fields of `Status` that count closures. The first three count those that have not ended.
STATES = "queued", "waiting", "inflight", "finished", "failed", "cancelled"


def _tables(status: Status) -> list[list[list[str]]]:
    """Returns tables of text: the closures, workers, ps tasks and timers, and any dynamic tables.

    The first row of each table is its heading.
    """
    size, timers = rich.filesize.decimal, dataclasses.asdict(status.timers)
    workers = [
        [str(i), w.address, w.state, f"{w.steps:,}", f"{w.rate:,.1f}", size(w.memory_used)]
        + [w.function or "", w.last_error or ""]
        for i, w in status.workers.items()
    ]
    ps = [
        [str(i), p.address, p.state, f"{p.variables:,}", size(p.bytes)]
        for i, p in status.ps.items()
    ]
    headings = "worker", "address", "state", "steps", "steps/s", "memory", "running", "last error"
    dynamic = [
        [name, *(f"{count:,}" for count in dataclasses.astuple(table))]
        for name, table in status.tables.items()
    ]
    tables = [
        [[*STATES], [f"{getattr(status, state):,}" for state in STATES]],
        [[*headings], *workers],
        [["ps", "address", "state", "variables", "size"], *ps],
        [[*timers], [f"{seconds:,.2f} s" for seconds in timers.values()]],
    ]
    if status.staleness is not None:
        tables.append([["staleness"], [f"{status.staleness:,.1f} updates"]])
    if dynamic:
        tables.append([["table", "rows", "capacity", "admissions", "evictions"], *dynamic])
    return tables


def _on_one_line(text: str) -> str:
    """Shortens a table cell, and blanks the control characters that a terminal would act on."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line if len(line) <= _LONGEST_CELL else line[: _LONGEST_CELL - 1] + "…"
