"""Each worker's recent calls, merged into as few spans as the page's timeline can show."""

from __future__ import annotations

import collections
import time
from typing import NamedTuple

from psclient.core.journal import Journal

_SECONDS_SHOWN = 60
_SPANS_IN_A_LANE = 500  # about one for each pixel


class Span(NamedTuple):
    """One call, or several that follow one another. The fields are those of a `CallRecord`."""

    began: float
    ended: float
    function: str
    ending: str


class Lanes(NamedTuple):
    """The spans of each worker from `start` to `end`, which are times of `time.perf_counter`."""

    start: float
    end: float
    spans: dict[int, list[Span]]


def recent_lanes(journal: Journal) -> Lanes:
    """Returns the lanes of the last minute, or of as much of it as the journal still has."""
    now = time.perf_counter()
    start = max(now - _SECONDS_SHOWN, journal.complete_since())
    finest = (now - start) / _SPANS_IN_A_LANE
    lanes = collections.defaultdict[int, list[Span]](list)
    for call in journal.since(start):
        spans = lanes[call.worker]
        if spans:
            began, ended, function, ending = spans[-1]
            looks_alike = function == call.function or call.ended - began < finest
            if looks_alike and ending == call.ending and call.began - ended < finest:
                spans[-1] = Span(began, call.ended, function, ending)
                continue
        spans.append(Span(call.began, call.ended, call.function, call.ending))
    return Lanes(start, now, dict(lanes))
