"""The client's side of `Trainer(consistency=...)`, whose other side is `store/rounds.py`.

With "sync" no request waits in a store. The client hands out the batches of one round, and ends it
when they have finished. So whatever frees a closure of a lost or cancelled worker frees a round.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from absl import logging

from psclient.internals import ClientInternals
from psclient.keras.sharded_source import ShardedSource
from psclient.keras.source_protocol import BatchSource, FinishedValues, Flags
from psclient.keras.steps import trained_weights, training_optimizers
from psclient.optimizers.rules import rule_of
from psclient.store.rounds import MOST_PLAIN_WORKERS
from psclient.store.specs import NAMES_WITH_RULES, RMS_RULES
from psclient.store.store import command
from psclient.tfcompat.keras.state import is_average, slots_of, storage_of
from psclient.variables.stored.stores import cluster_stores
from psclient.variables.stored.variable import StoredVariable

SETTINGS = "auto", "sync", "async"
_MOST_RMSPROP_WORKERS = 8  # with more, neither rounds nor a lower rate keep its accuracy


class Consistency:
    """Has the stores keep one setting for a model, during one `fit`.

    Raises:
        ValueError: The setting is "sync", and the stores do not update the model.
    """

    def __init__(self, setting: str, model: keras.Model, client: ClientInternals) -> None:
        self._setting, self._client = setting, client
        self._optimizers = training_optimizers(model)
        weights = trained_weights(model).values()
        stored = [each for each in weights if isinstance(storage_of(each), StoredVariable)]
        self._constrained = [(v, v.constraint) for v in stored if v.constraint is not None]
        self._averages = [
            (optimizer, weight, slot)
            for optimizer in self._optimizers
            for weight, kind, slot in slots_of(optimizer)
            if is_average(kind) and isinstance(storage_of(weight), StoredVariable)
        ]
        self._parts = collections.defaultdict[int, dict[int, int]](dict)
        for weight in stored:  # by the index of a ps and the number of a part, its weight's id
            spec = storage_of(weight).spec
            for number, index in enumerate(spec.tasks, spec.number):
                self._parts[index][number] = id(weight)
        self._lock = threading.Lock()  # so that a save never finds a round half ended
        obstacle = None
        if len(stored) < len(weights):
            obstacle = "some weights are not in psclient's store, as on plain servers"
        elif unknown := [each for each in self._optimizers if stored and not rule_of(each)]:
            name = type(unknown[0]).__name__
            obstacle = f"the store has no rule for {name}, as it has for {NAMES_WITH_RULES}"
        if obstacle and setting == "sync":
            raise ValueError(f'consistency="sync" cannot be honoured: {obstacle}.')
        if setting == "auto" and (risk := self._risk_to_accuracy(obstacle)):
            logging.warning("Stale gradients may cost this model accuracy: %s.", risk)

    @contextlib.contextmanager
    def kept(self, batches_left: int | None) -> Iterator[None]:
        """Keeps the setting in the block. No gradient is held after it, or during a save."""
        batches = max((int(each.iterations.numpy()) for each in self._optimizers), default=0)
        pace = self._setting == "sync", batches, batches_left and batches + batches_left
        with self._client.checkpoints.saver.before_each_rest(self.end_round):
            try:
                self._apply_held("set_pace", pace=pace if self._setting != "async" else None)
                yield
            except BaseException:
                if not self._client.membership.ps_failure:  # a recovery drops the paces
                    with contextlib.suppress(tf.errors.OpError):
                        self._apply_held("set_pace")
                raise
            self._apply_held("set_pace")

    def run(self, source: BatchSource, step: Any, wanted: Flags, saves: Flags) -> FinishedValues:
        """Does what `source.run` does, and ends a round wherever one must end."""
        is_sync = self._setting == "sync"
        if isinstance(source, ShardedSource):
            source.rounds = (self._workers, self.end_round) if is_sync else None
        elif is_sync or saves:
            return self._run_in_rounds(source, step, wanted, saves or itertools.repeat(False))
        return source.run(step, wanted, saves)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this, no step runs and no gradient is held."""
        with self._client.queue.barrier.paused():
            self.end_round()
            yield

    def end_round(self) -> None:
        """Has the stores apply the gradients that they hold. No step may be running."""
        self._apply_held("end_round")

    def _run_in_rounds(
        self, source: BatchSource, step: Any, wanted: Flags, saves: Iterator[bool]
    ) -> FinishedValues:
        ends = collections.deque[bool]()  # for each batch that is out, whether it ends a round

        def pauses() -> Iterator[bool]:
            size = 0
            for is_saved in saves:
                is_last = is_saved or (self._setting == "sync" and size + 1 >= self._workers())
                size = 0 if is_last else size + 1
                ends.append(is_last)
                yield is_last

        with contextlib.closing(source.run(step, wanted, pauses())) as values:
            for value in values:
                if ends.popleft():
                    self.end_round()
                yield value

    def _apply_held(self, name: str, **options: Any) -> None:
        """Runs a command that ends the round, and then does what Keras does after an update."""
        with self._lock:
            before = [weight.numpy() for _, weight, _ in self._averages]
            updated = set[int]()
            for index, parts in self._parts.items():
                (found,) = cluster_stores().ask(index, command(name, numbers=[*parts], **options))
                updated.update(parts[number] for number in found.view("int64").tolist())
            # The round's last batch has averaged the old value, and should have had the new one.
            for (optimizer, weight, average), old in zip(self._averages, before, strict=True):
                if id(weight) in updated:
                    momentum = optimizer.ema_momentum if optimizer.iterations.numpy() > 1 else 0
                    average.assign_add((1 - momentum) * (weight.numpy() - old))
            for weight, constraint in self._constrained:
                if id(weight) in updated:
                    weight.assign(constraint(weight))

    def _risk_to_accuracy(self, obstacle: str | None) -> str | None:
        """Returns why "auto" cannot make up for this many workers, if it cannot."""
        if obstacle:
            return obstacle if self._workers() > MOST_PLAIN_WORKERS else None
        rules = filter(None, map(rule_of, self._optimizers))
        if self._workers() > _MOST_RMSPROP_WORKERS and any(r.number in RMS_RULES for r in rules):
            return f"RMSprop learns slowly with over {_MOST_RMSPROP_WORKERS} workers, unlike Adam"
        return None

    def _workers(self) -> int:
        return max(1, sum(m.state == "live" for m in self._client.membership.of_job("worker")))
