"""A click model with 26 tables, against TorchRec, the stock coordinator and the last release.

TorchRec has two ranks, and the others two workers and two ps. Stock is tf-keras on plain servers.
`clicks:NAME` runs the rows whose names in `run` begin with NAME, as in `clicks:narrow`.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks import click_jobs, torchrec_peer
from benchmarks.click_data import Workload
from benchmarks.harness import RELEASE, Row, chosen
from benchmarks.namespaces import limited_hosts
from benchmarks.turns import TASKS, Contestant, Usage, median, take_turns
from psclient.tests.hosts import NoNamespacesError

RUNS, TORCHREC_RUNS, GATE_RUNS = 5, 9, 20
MODELS = {"wide": Workload("wide", 80), "narrow": Workload("narrow", 240)}
TORCHREC_TARGETS = {"wide": 1.1, "narrow": 2}
# Steps a second at least, ps CPU at most, and bytes at most, as ratios to stock.
TARGETS = {"wide": (2.2, 0.17, 0.75), "narrow": (5, 0.13, 0.5)}
RELEASE_TARGETS = {"wide": (1.25, None, None), "narrow": (1.7, 0.5, None)}
NETWORK_TARGETS = {"wide": 1.4, "narrow": 1.8}
VARIANTS = {
    "adam": Workload("narrow", 60, optimizer="Adam", options={"learning_rate": 0.001}),
    "multi-hot": Workload("narrow", 40, multi_hot={f"c{i}": 8 for i in (0, 2, 6, 9, 11, 14)}),
    "batch-256": Workload("narrow", 100, batch_size=256),
    "batch-4096": Workload("narrow", 25, batch_size=4096),
}
# Stock's Adam updates every row of every table, as Keras 3 does on plain servers.
SHORT_STEPS = 12
# Each of the two workers goes through the nine training files about once.
AUC_EXAMPLES, AUC_FILES, AUC_STEPS = 143_360, 10, 252
AUC_RUNS = 20  # one run varies by nearly as much as the two sides may differ
TWO_TOWER_EPOCHS = 5

OURS, STOCK, OURS_ON_PLAIN = ("psclient", "ours"), ("stock", "plain"), ("psclient", "plain")
RELEASED = "released", "ours"

Contestants = Callable[..., Contestant]


def _step_usage(entries: Sequence[tuple[Any, ...]]) -> list[Usage]:
    """Returns what each entry's median step uses."""
    return [*map(median, take_turns(entries, RUNS, click_jobs.epochs))]


def _speed(name: str, mine: Usage, theirs: Usage, target: float | None = None) -> Row:
    detail = f"{1 / mine.seconds:.1f} against {1 / theirs.seconds:.1f} a second"
    return Row(name, theirs.seconds / mine.seconds, "×", detail, at_least=target)


def _ratios(
    name: str, mine: Usage, theirs: Usage, targets: Sequence[float | None] = (None,) * 3
) -> Iterator[Row]:
    speed, ps_cpu, moved = targets
    yield _speed(f"{name}: steps", mine, theirs, speed)
    detail = (
        f"{mine.ps_cpu * 1e3:.1f} against {theirs.ps_cpu * 1e3:.1f} ms a step; "
        f"all processes {mine.cpu * 1e3:.1f} against {theirs.cpu * 1e3:.1f}"
    )
    yield Row(f"{name}: ps CPU", mine.ps_cpu / theirs.ps_cpu, "×", detail, at_most=ps_cpu)
    if not theirs.bytes:
        print(f"  {name}: bytes are skipped, because counting them needs iproute2's ss.")
        return
    detail = f"{mine.bytes / 1e6:.2f} against {theirs.bytes / 1e6:.2f} MB a step"
    yield Row(f"{name}: bytes", mine.bytes / theirs.bytes, "×", detail, at_most=moved)


def _model(size: str, get: Contestants) -> Iterator[Row]:
    contestants = get(*OURS), get(*RELEASED), get(*STOCK), get("tf_keras")
    mine, released, theirs, local = _step_usage([(each, MODELS[size]) for each in contestants])
    yield from _ratios(f"{size}, to {RELEASE}", mine, released, RELEASE_TARGETS[size])
    yield from _ratios(f"{size}, to stock", mine, theirs, TARGETS[size])
    yield _speed(f"{size}: steps, against one process", mine, local)


def _torchrec(size: str, get: Contestants) -> Iterator[Row]:
    if not torchrec_peer.is_installed():
        return
    work = MODELS[size]
    with contextlib.closing(torchrec_peer.TorchRec()) as peer:
        turns = take_turns([(get(*OURS), work), (peer, work)], TORCHREC_RUNS, click_jobs.epochs)
    mine, theirs = map(median, turns)
    ratios = [b.seconds / a.seconds for a, b in zip(*turns, strict=True)]
    detail = (
        f"{work.batch_size / mine.seconds:,.0f} against {work.batch_size / theirs.seconds:,.0f} a "
        f"second; {min(ratios):.2f}× to {max(ratios):.2f}× by turn; CPU {mine.cpu * 1e3:.1f} "
        f"against {theirs.cpu * 1e3:.1f} ms"
    )
    ratio, target = theirs.seconds / mine.seconds, TORCHREC_TARGETS[size]
    yield Row(f"{size}, to TorchRec: examples", ratio, "×", detail, at_least=target)


def _products(get: Contestants) -> Iterator[Row]:
    with contextlib.closing(Contestant("keras")) as local:
        for size, work in MODELS.items():
            entries = [(get(*OURS), work), (local, work, click_jobs.matrix_products)]
            mine, alone = _step_usage(entries)
            detail = f"{alone.cpu * 1e3:.1f} of {mine.cpu * 1e3:.1f} ms a step"
            yield Row(
                f"{size}: CPU of matrix products alone", 100 * alone.cpu / mine.cpu, "%", detail
            )


def _plain_servers(get: Contestants) -> Iterator[Row]:
    work = replace(MODELS["narrow"], steps=SHORT_STEPS)
    with contextlib.closing(Contestant(*OURS_ON_PLAIN)) as on_plain:
        mine, theirs = _step_usage([(on_plain, work), (get(*STOCK), work)])
    yield from _ratios("narrow, plain servers, to stock", mine, theirs)


def _variant(name: str, get: Contestants) -> Iterator[Row]:
    work = VARIANTS[name]
    stock_work = replace(work, steps=SHORT_STEPS) if work.optimizer == "Adam" else work
    entries = [(get(*OURS), work), (get(*RELEASED), work), (get(*STOCK), stock_work)]
    mine, released, theirs = _step_usage(entries)
    yield _speed(f"narrow, {name}, to {RELEASE}: steps", mine, released)
    yield from _ratios(f"narrow, {name}, to stock", mine, theirs)


def _gates(get: Contestants) -> Iterator[Row]:
    """The difference is small beside the noise, so this is the median of many pairs of turns."""
    with (
        contextlib.closing(Contestant("psclient", "gated")) as gated,
        contextlib.closing(Contestant("psclient", "ungated")) as ungated,
    ):
        work = Workload("ordinary", 200)
        turns = take_turns([(gated, work), (ungated, work)], GATE_RUNS, click_jobs.ordinary_epochs)
    mine, theirs = map(median, turns)
    detail = (
        f"{mine.seconds * 1e3:.1f} against {theirs.seconds * 1e3:.1f} ms a step; "
        f"CPU {mine.cpu * 1e3:.1f} against {theirs.cpu * 1e3:.1f}"
    )
    ratio = statistics.median(a.seconds / b.seconds for a, b in zip(*turns, strict=True))
    yield Row("tf.Variables: time with gates, to without", ratio, "×", detail)


def _network(sizes: Sequence[str]) -> Iterator[Row]:
    """The two contestants share the five hosts, since only one of them runs at a time."""
    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(limited_hosts(len(TASKS) + 1))
        except NoNamespacesError as error:
            print(f"  1 Gbit/s is skipped, because it needs root and iproute2. {error}")
            return
        contestants = [
            cleanup.enter_context(contextlib.closing(Contestant(kind, servers, hosts)))
            for kind, servers in (OURS, STOCK)
        ]
        for size in sizes:
            mine, theirs = _step_usage([(each, MODELS[size]) for each in contestants])
            yield _speed(f"{size}, 1 Gbit/s: steps", mine, theirs, NETWORK_TARGETS[size])


def _auc(get: Contestants) -> Iterator[Row]:
    def call(contestant: Contestant, files: list[str]) -> float:
        contestant.start(click_jobs.held_out_auc, files, AUC_STEPS)
        return contestant.wait()

    ours, stock = get(*OURS), get(*STOCK)
    with tempfile.TemporaryDirectory() as folder:
        ours.start(click_jobs.write_clicks, folder, AUC_EXAMPLES, AUC_FILES)
        files = ours.wait()
        runs = [(call(ours, files), call(stock, files)) for _ in range(AUC_RUNS)]
    mine, theirs = zip(*runs, strict=True)
    detail = " against ".join(
        f"{statistics.mean(each):.4f} ({min(each):.4f} to {max(each):.4f})"
        for each in (mine, theirs)
    )
    difference = abs(statistics.mean(mine) - statistics.mean(theirs))
    yield Row("held-out AUC: difference × 1,000", difference * 1e3, "", detail, at_most=3)


def _first_step(get: Contestants) -> Iterator[Row]:
    """It is one run of each, because only a process's first model pays every fixed cost."""
    (mine, my_extra), (local, local_extra) = (
        click_jobs.time_first_step(each, MODELS["wide"]) for each in (get(*OURS), get("keras"))
    )
    detail = f"{mine:.1f} against {local:.1f} s"
    yield Row("first step, against local Keras", mine / local, "×", detail, at_most=1.5)
    yield Row("first epoch: extra CPU", my_extra, "s", f"{local_extra:.1f} s in local Keras")


def _two_tower(get: Contestants) -> Iterator[Row]:
    def measure(contestant: Contestant) -> float:
        contestant.start(click_jobs.two_tower, TWO_TOWER_EPOCHS)
        contestant.wait()
        cpu = contestant.turn().cpu
        contestant.resume()
        return cpu

    contestants = get(*OURS), get("keras")
    runs = [[measure(each) for each in contestants] for _ in range(RUNS)]
    mine, local = map(statistics.median, zip(*runs, strict=True))
    detail = f"{mine:.1f} against {local:.1f} CPU-seconds for {TWO_TOWER_EPOCHS} epochs"
    yield Row("two-tower CPU, against local Keras", mine / local, "×", detail, at_most=2.5)


def run(only: str) -> Iterator[Row]:
    measures: dict[str, Callable[[Contestants], Iterator[Row]]] = {
        "first step": _first_step,  # it must come first, while the processes are new
        "two-tower": _two_tower,
        **{f"torchrec-{size}": functools.partial(_torchrec, size) for size in MODELS},
        **{size: functools.partial(_model, size) for size in MODELS},
        **{f"variants-{name}": functools.partial(_variant, name) for name in VARIANTS},
        "products": _products,
        "plain": _plain_servers,
        "gates": _gates,
        "auc": _auc,
    }
    names = chosen("clicks", [*measures, *(f"network-{size}" for size in MODELS)], only)
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def get(kind: str, servers: str | None = None) -> Contestant:
            return cleanup.enter_context(contextlib.closing(Contestant(kind, servers)))

        for name in names:
            if name in measures:
                yield from measures[name](get)
    if sizes := [size for size in MODELS if f"network-{size}" in names]:
        yield from _network(sizes)
