"""Writes the journal as a timeline in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

import json
from typing import Any

from psclient.core.journal import Journal

_CLIENT_TRACK = 1
_Event = dict[str, Any]


def timeline_json(journal: Journal) -> str:
    """Returns the timeline as JSON, with one track for each worker and one for the client.

    The format's "ph" field is the type of an event: "X" is a span, "i" an instant, "C" a counter,
    and "M" the name of a track or a process.
    """

    def microseconds(moment: float) -> int:
        return round((moment - journal.began) * 1e6)

    def event(name: str, kind: str, worker: int | None, began: float, **fields: Any) -> _Event:
        track = _CLIENT_TRACK if worker is None else _CLIENT_TRACK + 1 + worker
        place = {"pid": 1, "tid": track, "ts": microseconds(began)}
        return {"name": name, "cat": kind, **place, **fields}

    def span(
        name: str, kind: str, worker: int | None, began: float, ended: float, **args: Any
    ) -> _Event:
        length = microseconds(ended) - microseconds(began)
        return event(name, kind, worker, began, ph="X", dur=length, args=args)

    events = []
    for call in journal.since(journal.began):
        worker, began, ended = call.worker, call.began, call.ended
        details = {"steps": call.steps, "ending": call.ending, "input_seconds": call.input}
        events.append(span(call.function, "call", worker, began, ended, **details))
        events.append(event("queued", "queue", None, began, ph="C", args={"closures": call.queued}))
        if call.ending in ("cancelled", "lost"):
            events.append(event(f"call {call.ending}", "call", worker, ended, ph="i", s="t"))
    for kind, text, event_worker, began, ended in journal.events:
        if kind == "trace":
            events.append(span(f"tracing {text}", kind, None, began, ended))
        else:
            scope = "g" if event_worker is None else "t"
            events.append(
                event(kind, kind, event_worker, began, ph="i", s=scope, args={"text": text})
            )
    for index in (None, *journal.worker_totals.copy()):
        name = {"name": "client" if index is None else f"worker {index}"}
        events.append(event("thread_name", "", index, journal.began, ph="M", args=name))
    events.append(event("process_name", "", None, journal.began, ph="M", args={"name": "psclient"}))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
