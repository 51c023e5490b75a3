"""Finds what keeps a job from going faster, from the journal's record of recent calls.

Each check looks for one bottleneck, and returns a `Diagnosis` if it finds it, or else `None`.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from psclient.clusters.spec import Task
from psclient.core.journal import CallRecord, Journal
from psclient.graphs import whole_tables

_MIN_CALLS = 5


@dataclass(frozen=True)
class Diagnosis:
    """What slows a job down, as `Client.diagnose` returns it. It prints as a few sentences.

    Attributes:
        bottleneck: `"retracing"`, `"whole table"`, `"empty queue"`, `"idle workers"`,
            `"straggler"`, `"input"`, `"hot ps"` or `"round trips"`; or `None` if nothing is wrong.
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
    """Returns the first bottleneck found in the last `seconds` in which anything ran.

    The checks run in order of cause: an earlier bottleneck can produce the signs of a later one.
    `workers` has the indexes of the workers to look at, and `ps` is the number of ps tasks.
    """
    ends = [call.ended for call in [*journal.calls.copy(), *journal.since(time.perf_counter())]]
    latest = max(ends, default=0)
    changes = [
        event.ended
        for event in journal.events.copy()
        if event.kind == "change" and event.ended < latest
    ]
    start = max([latest - seconds, *changes])  # calls from before the cluster changed do not count
    calls = [call for call in journal.since(start) if call.worker in workers]
    if len(calls) < _MIN_CALLS:
        return Diagnosis(None, f"Only {len(calls)} calls have run.", "Ask again after some more.")
    summary = _CallSummary(journal, calls, start, len(workers), ps)
    checks = (
        _retracing,
        _whole_table,
        _empty_queue,
        _straggler,
        _idle_workers,
        _input,
        _hot_ps,
        _round_trips,
    )
    return next(filter(None, (check(summary) for check in checks)), None) or Diagnosis(
        None,
        f"In {summary.seconds:.1f} s the workers ran {summary.steps:,} steps, and were busy "
        f"{summary.busy_share:.0%} of the time.",
        "The time goes into the steps themselves. More workers should help.",
    )


class _CallSummary:
    """The figures about the recent calls that the checks share.

    Attributes:
        seconds: The length of the period that the calls cover.
        steps: How many steps they ran.
        busy_share: The share of the workers' time that they spent in calls.
        tracings: The journal's events for the functions that were traced in the period.
        empty_queue_share: The share of calls that began with fewer closures queued than workers.
        steady_calls: The calls that finished a step. Each function's first call on each worker is
            left out, because it also builds the graph.
        step_seconds: The time that the steady calls spent in their steps.
        overhead_share: The share of the steady calls' time that was not spent in their steps.
    """

    def __init__(
        self, journal: Journal, calls: list[CallRecord], start: float, workers: int, ps: int
    ) -> None:
        self.calls, self.workers, self.ps = calls, workers, ps
        start, end = max(start, min(c.began for c in calls)), max(c.ended for c in calls)
        self.seconds = max(end - start, 1e-9)
        self.steps = sum(call.steps for call in calls)
        self.busy_share = sum(c.ended - max(c.began, start) for c in calls) / (
            workers * self.seconds
        )
        self.tracings = [
            event
            for event in journal.events.copy()
            if event.kind == "trace" and event.ended > start
        ]
        self.empty_queue_share = sum(call.queued < workers for call in calls) / len(calls)
        first = {(call.worker, call.function): call for call in reversed(calls)}
        self.steady_calls = [c for c in calls if c.steps and c is not first[c.worker, c.function]]
        wall = sum(call.seconds for call in self.steady_calls)
        self.step_seconds = sum(call.work or 0 for call in self.steady_calls)
        self.overhead_share = 1 - self.step_seconds / wall if wall else 0.0


def _retracing(summary: _CallSummary) -> Diagnosis | None:
    """Finds a function that is traced again and again."""
    for function, count in Counter(event.text for event in summary.tracings).most_common(1):
        spent = sum(
            event.ended - event.began for event in summary.tracings if event.text == function
        )
        # The limit is low because every worker must also build each new graph, which is slower.
        if count >= 5 and spent > 0.05 * summary.seconds:
            return Diagnosis(
                "retracing",
                f"{function} was traced {count} times in {summary.seconds:.1f} s, which took "
                f"{spent:.1f} s, and workers had to build each new graph.",
                "Pass tensors of one shape rather than Python values, or give it an "
                "input_signature. Make the tf.function once, outside the loop.",
            )
    return None


def _whole_table(summary: _CallSummary) -> Diagnosis | None:
    """Finds that most of the time goes to steps which read or write all of a table."""
    calls = [call for call in summary.calls if call.whole_tables]
    if sum(call.seconds for call in calls) > sum(call.seconds for call in summary.calls) / 2:
        found = whole_tables.describe(calls[-1].whole_tables)
        return Diagnosis("whole table", f"{calls[-1].function} {found}.", whole_tables.WAY_OUT)
    return None


def _empty_queue(summary: _CallSummary) -> Diagnosis | None:
    """Finds that the program schedules closures more slowly than the workers run them."""
    if summary.empty_queue_share > 0.7 and (
        summary.busy_share < 0.7 or summary.overhead_share > 0.5
    ):
        return Diagnosis(
            "empty queue",
            f"The queue was all but empty at the start of {summary.empty_queue_share:.0%} of "
            f"the calls, and the workers were busy {summary.busy_share:.0%} of the time.",
            "The loop does not keep the queue full. Schedule many closures before each join or "
            "fetch, and move slow work, such as reading data, from the loop to the workers. "
            "An epoch needs several shards for each worker.",
        )
    return None


def _straggler(summary: _CallSummary) -> Diagnosis | None:
    """Finds a worker whose steps take several times as long as those of the others."""
    samples: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for call in summary.steady_calls:
        samples[call.function][call.worker].append((call.work or call.seconds) / call.steps)
    for function, by_worker in samples.items():
        step_seconds = {
            w: statistics.median(times) for w, times in by_worker.items() if len(times) >= 3
        }
        if len(step_seconds) > 1:
            slowest = max(step_seconds, key=step_seconds.__getitem__)
            usual = statistics.median(each for w, each in step_seconds.items() if w != slowest)
            if step_seconds[slowest] > max(3 * usual, usual + 0.002):
                return Diagnosis(
                    "straggler",
                    f"Worker {slowest} takes {step_seconds[slowest] * 1e3:,.1f} ms for a step of "
                    f"{function}, and the others {usual * 1e3:,.1f} ms.",
                    "Look at that machine's load, network and input files, or let it go with "
                    f"client.remove_worker({slowest}).",
                )
    return None


def _idle_workers(summary: _CallSummary) -> Diagnosis | None:
    """Finds that workers are idle although closures are queued."""
    if summary.busy_share < 0.6 and summary.empty_queue_share < 0.3:
        return Diagnosis(
            "idle workers",
            "Closures were queued, yet the workers were busy only "
            f"{summary.busy_share:.0%} of the time.",
            "Look for worker= or resources= that few workers meet, closures that each need the "
            "last one's result, frequent checkpoints, or slow work after each join.",
        )
    return None


def _input(summary: _CallSummary) -> Diagnosis | None:
    """Finds that steps spend much of their time waiting for their dataset."""
    share = sum(call.input for call in summary.steady_calls) / max(summary.step_seconds, 1e-9)
    if share > 0.4 and summary.overhead_share < 0.5:
        return Diagnosis(
            "input",
            f"Steps spent {min(share, 1):.0%} of their time waiting for the next batch.",
            "Add .prefetch() to the dataset, map and interleave with num_parallel_calls, cache "
            "what is costly to parse, and keep Python out of it.",
        )
    return None


def _hot_ps(summary: _CallSummary) -> Diagnosis | None:
    """Finds one ps that carries most of a heavy traffic."""
    bytes_by_ps: Counter[object] = Counter()
    for call in summary.calls:
        for task, size in call.traffic.items():
            if isinstance(task, Task) and task.job == "ps":
                bytes_by_ps[task] += size * call.steps
    for task, size in bytes_by_ps.most_common(1):
        # A lone ps always has all the traffic, so it needs far more of it to count as hot.
        heavy = size / summary.seconds > (10e6 if summary.ps > 1 else 1e9)
        if heavy and size > 0.75 * bytes_by_ps.total() and size > 250e3 * summary.steps:
            return Diagnosis(
                "hot ps",
                f"{task} carries about {size / bytes_by_ps.total():.0%} of the traffic: "
                f"{size / summary.steps / 1e6:,.1f} MB a step, "
                f"{size / summary.seconds / 1e6:,.0f} MB a second.",
                "Split large variables over several ps tasks with variable_partitioner, and read "
                "tables with tf.gather rather than whole.",
            )
    return None


def _round_trips(summary: _CallSummary) -> Diagnosis | None:
    """Finds that more time goes on talking to the workers than on running steps."""
    plain = [call for call in summary.steady_calls if call.work is None]
    if sum(call.seconds for call in plain) > sum(call.seconds for call in summary.steady_calls) / 2:
        return Diagnosis(
            "round trips",
            f"Most of the time went to plain callables, such as {plain[-1].function}. Their Python "
            "runs in the client, and each of their ops is a round trip.",
            "Decorate them with @tf.function.",
        )
    if summary.overhead_share > 0.5:
        size = sum(call.steps for call in summary.steady_calls) / len(summary.steady_calls)
        return Diagnosis(
            "round trips",
            f"{summary.overhead_share:.0%} of the calls' time went on getting to the workers and "
            f"back, with {size:,.1f} steps in a call.",
            "Let closures fuse: schedule runs of one tf.function, with fuse=True and no timeout. "
            "Use put for large arguments, or do more in each step.",
        )
    return None
