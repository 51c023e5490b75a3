"""Naming what keeps a job from going faster."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from psclient.clusters.spec import Task
from psclient.core.journal import CallRecord, Journal

_LEAST_CALLS = 5


@dataclass(frozen=True)
class Diagnosis:
    """What `Client.diagnose` returns. It prints as a few sentences.

    Attributes:
        bottleneck: `"retracing"`, `"empty queue"`, `"idle workers"`, `"straggler"`, `"input"`,
            `"hot ps"` or `"round trips"`; or `None` if nothing is wrong.
        evidence: The measurements behind that.
        advice: What to try next.
    """

    bottleneck: str | None
    evidence: str
    advice: str

    def __repr__(self) -> str:
        verdict = f"Bottleneck: {self.bottleneck}." if self.bottleneck else "No bottleneck found."
        return f"{verdict}\n{self.evidence}\n{self.advice}"


def diagnose(journal: Journal, workers: Collection[int], ps: int, seconds: float) -> Diagnosis:
    """Looks at the last `seconds` in which anything ran. An earlier check explains later ones."""
    ends = [call.ended for call in [*journal.calls.copy(), *journal.since(time.perf_counter())]]
    latest = max(ends, default=0)
    changes = [m.ended for m in journal.events.copy() if m.kind == "change" and m.ended < latest]
    start = max([latest - seconds, *changes])  # what came before was another cluster
    calls = [call for call in journal.since(start) if call.worker in workers]
    if len(calls) < _LEAST_CALLS:
        return Diagnosis(None, f"Only {len(calls)} calls have run.", "Ask again after some more.")
    window = _Window(journal, calls, start, len(workers), ps)
    checks = _retracing, _empty_queue, _straggler, _idle_workers, _input, _hot_ps, _round_trips
    return next(filter(None, (check(window) for check in checks)), None) or Diagnosis(
        None,
        f"In {window.seconds:.1f} s the workers ran {window.steps:,} steps, and were busy "
        f"{window.busy:.0%} of the time.",
        "The time goes into the steps themselves. More workers should help.",
    )


class _Window:
    """The sums that the checks share.

    Attributes:
        busy: The share of the workers' time that they spent in calls.
        steady: The calls that finished, but for each function's first on each worker, which also
            builds its graph.
        overhead: The share of those calls' time that was not spent in their steps.
    """

    def __init__(
        self, journal: Journal, calls: list[CallRecord], start: float, workers: int, ps: int
    ) -> None:
        self.calls, self.workers, self.ps = calls, workers, ps
        start, end = max(start, min(c.began for c in calls)), max(c.ended for c in calls)
        self.seconds = max(end - start, 1e-9)
        self.steps = sum(call.steps for call in calls)
        self.busy = sum(c.ended - max(c.began, start) for c in calls) / (workers * self.seconds)
        self.traces = [m for m in journal.events.copy() if m.kind == "trace" and m.ended > start]
        self.empty = sum(call.behind < workers for call in calls) / len(calls)
        first = {(call.worker, call.function): call for call in reversed(calls)}
        self.steady = [c for c in calls if c.steps and c is not first[c.worker, c.function]]
        wall = sum(call.seconds for call in self.steady)
        self.work = sum(call.work or 0 for call in self.steady)
        self.overhead = 1 - self.work / wall if wall else 0.0


def _retracing(window: _Window) -> Diagnosis | None:
    for function, count in Counter(mark.text for mark in window.traces).most_common(1):
        spent = sum(mark.ended - mark.began for mark in window.traces if mark.text == function)
        # Each trace also costs every worker a graph to build, which is several times as slow.
        if count >= 5 and spent > 0.05 * window.seconds:
            return Diagnosis(
                "retracing",
                f"{function} was traced {count} times in {window.seconds:.1f} s, which took "
                f"{spent:.1f} s, and workers had to build each new graph.",
                "Pass tensors of one shape rather than Python values, or give it an "
                "input_signature. Make the tf.function once, outside the loop.",
            )
    return None


def _empty_queue(window: _Window) -> Diagnosis | None:
    if window.empty > 0.7 and (window.busy < 0.7 or window.overhead > 0.5):
        return Diagnosis(
            "empty queue",
            f"The queue was all but empty at the start of {window.empty:.0%} of the calls, and "
            f"the workers were busy {window.busy:.0%} of the time.",
            "The loop does not keep the queue full. Schedule many closures before each join or "
            "fetch, and move slow work, such as reading data, from the loop to the workers. "
            "An epoch needs several shards for each worker.",
        )
    return None


def _straggler(window: _Window) -> Diagnosis | None:
    samples: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for call in window.steady:
        samples[call.function][call.worker].append((call.work or call.seconds) / call.steps)
    for function, by_worker in samples.items():
        pace = {w: statistics.median(times) for w, times in by_worker.items() if len(times) >= 3}
        if len(pace) > 1:
            slowest = max(pace, key=pace.__getitem__)
            usual = statistics.median(each for w, each in pace.items() if w != slowest)
            if pace[slowest] > max(3 * usual, usual + 0.002):
                return Diagnosis(
                    "straggler",
                    f"Worker {slowest} takes {pace[slowest] * 1e3:,.1f} ms for a step of "
                    f"{function}, and the others {usual * 1e3:,.1f} ms.",
                    "Look at that machine's load, network and input files, or let it go with "
                    f"client.remove_worker({slowest}).",
                )
    return None


def _idle_workers(window: _Window) -> Diagnosis | None:
    if window.busy < 0.6 and window.empty < 0.3:
        return Diagnosis(
            "idle workers",
            f"Closures were queued, yet the workers were busy only {window.busy:.0%} of the time.",
            "Look for worker= or resources= that few workers meet, closures that each need the "
            "last one's result, frequent checkpoints, or slow work after each join.",
        )
    return None


def _input(window: _Window) -> Diagnosis | None:
    share = sum(call.input for call in window.steady) / max(window.work, 1e-9)
    if share > 0.4 and window.overhead < 0.5:
        return Diagnosis(
            "input",
            f"Steps spent {min(share, 1):.0%} of their time waiting for the next batch.",
            "Add .prefetch() to the dataset, map and interleave with num_parallel_calls, cache "
            "what is costly to parse, and keep Python out of it.",
        )
    return None


def _hot_ps(window: _Window) -> Diagnosis | None:
    moved: Counter[object] = Counter()
    for call in window.calls:
        for task, size in call.traffic.items():
            if isinstance(task, Task) and task.job == "ps":
                moved[task] += size * call.steps
    for task, size in moved.most_common(1):
        # One ps alone has all the traffic by definition, so it takes far more to be a problem.
        heavy = size / window.seconds > (10e6 if window.ps > 1 else 1e9)
        if heavy and size > 0.75 * moved.total() and size > 250e3 * window.steps:
            return Diagnosis(
                "hot ps",
                f"{task} carries about {size / moved.total():.0%} of the traffic: "
                f"{size / window.steps / 1e6:,.1f} MB a step, "
                f"{size / window.seconds / 1e6:,.0f} MB a second.",
                "Split large variables over several ps tasks with variable_partitioner, and read "
                "tables with tf.gather rather than whole.",
            )
    return None


def _round_trips(window: _Window) -> Diagnosis | None:
    plain = [call for call in window.steady if call.work is None]
    if sum(call.seconds for call in plain) > sum(call.seconds for call in window.steady) / 2:
        return Diagnosis(
            "round trips",
            f"Most of the time went to plain callables, such as {plain[-1].function}. Their Python "
            "runs in the client, and each of their ops is a round trip.",
            "Decorate them with @tf.function.",
        )
    if window.overhead > 0.5:
        size = sum(call.steps for call in window.steady) / len(window.steady)
        return Diagnosis(
            "round trips",
            f"{window.overhead:.0%} of the calls' time went on getting to the workers and back, "
            f"with {size:,.1f} steps in a call.",
            "Let closures fuse: schedule runs of one tf.function, with fuse=True and no timeout. "
            "Use put for large arguments, or do more in each step.",
        )
    return None
