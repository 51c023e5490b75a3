"""The options and components of a client: how they are joined, and the order of their ends."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import termination, units
from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.core.callbacks import CallbackRunner
from psclient.core.cancellation import CancellationManager
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.data.epochs.epoch_runner import EpochRunner
from psclient.errors import FunctionRetryableError, ParameterServerFailureError
from psclient.kinds import ConcreteFunction
from psclient.membership.job_outcome import Ending, JobOutcome
from psclient.membership.membership import Membership
from psclient.membership.reconciler import ClusterReconciler
from psclient.membership.targets import Target
from psclient.observe.monitor import Monitor
from psclient.process_state import PROCESS
from psclient.recovery.preemption import PreemptionSaver
from psclient.serving.export import take_over_exports
from psclient.submit.cached_tensors import CachedTensors
from psclient.submit.closures import ClosureMaker
from psclient.submit.tracing import Tracer
from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.keras.names import record_automatic_names
from psclient.tfcompat.keras.seeds import add_offsets_to_seeds
from psclient.tfcompat.patches import function_removal_deferred
from psclient.tfcompat.tracing.functions import drop_traces_that_capture
from psclient.timings import TIMINGS
from psclient.variables.creation import AUTO, NEEDS_STORE
from psclient.variables.registry import variable_registry
from psclient.variables.stored.stores import cluster_stores


@dataclass(kw_only=True)
class ClientOptions:
    """The keyword arguments of `Client`, which describes them. A bad one raises here."""

    variable_partitioner: Callable[..., Sequence[int]] | str | None
    fuse: bool
    rewrite: bool
    lazy_updates: bool
    on_error: str
    max_queued: int
    max_attempts: int
    min_workers: int
    connect_timeout: float
    worker_timeout: float
    kill_timeout: float
    ps_timeout: float

    def __post_init__(self) -> None:
        partitioner = self.variable_partitioner
        if not callable(partitioner) and partitioner not in (None, AUTO):
            raise ValueError(
                f'variable_partitioner must be "auto" or a callable, not {partitioner!r}.'
            )
        if self.on_error not in ("cancel", "continue"):
            raise ValueError(f'on_error must be "cancel" or "continue", not {self.on_error!r}.')
        self.max_queued = units.check_count("max_queued", self.max_queued)
        self.max_attempts = units.check_count("max_attempts", self.max_attempts)
        self.min_workers = units.check_count("min_workers", self.min_workers)
        self.connect_timeout = units.check_seconds("connect_timeout", self.connect_timeout)
        self.worker_timeout = units.check_seconds("worker_timeout", self.worker_timeout)
        self.kill_timeout = units.check_seconds("kill_timeout", self.kill_timeout)
        self.ps_timeout = units.check_seconds("ps_timeout", self.ps_timeout)


class ClientInternals:
    """The components of one `Client`. `psclient.client.internals_of` gives them; users never do.

    The constructor connects to `target` and starts the components. It gives their ends to
    `cleanup`, which runs them in the opposite order.

    Attributes:
        ending: How the job has ended. The client sets it before it closes `cleanup`.
    """

    def __init__(
        self, target: Target, options: ClientOptions, cleanup: contextlib.ExitStack
    ) -> None:
        self.strategy = strategy = target.connect(
            options.variable_partitioner,
            options.min_workers,
            options.connect_timeout,
            options.ps_timeout,
        )
        self.ending = Ending.FAILED
        self.variables = variable_registry()
        self.queue = queue = CoordinatedClosureQueue(
            CancellationManager(),
            options.max_queued,
            FunctionRetryableError,
            options.max_attempts,
            _carry_on if options.on_error == "continue" else lambda error: False,
            functools.partial(tf.errors.DeadlineExceededError, None, None),
        )
        self.membership = membership = Membership(
            strategy, queue, options.kill_timeout, options.ps_timeout, target.cluster
        )
        self.cached_tensors = CachedTensors(queue)
        self.checkpoints = CheckpointerSet(queue, membership, self._drop_traces)
        take_over_exports()
        saver = PreemptionSaver(queue, membership, self.checkpoints)
        after_tracing = functools.partial(_notice_new_variables, self.checkpoints)
        self.tracer = Tracer(strategy, queue.journal, after_tracing, rewrite=options.rewrite)
        self.closures = ClosureMaker(self.tracer, self.cached_tensors, fuse=options.fuse)
        self.epochs = EpochRunner(queue, self.tracer, membership, self.checkpoints)

        _adapt_keras(options, cleanup)
        cleanup.enter_context(function_removal_deferred())
        cleanup.callback(membership.close)
        if not target.cluster:
            JobOutcome.forget_undecided()
            outcome = JobOutcome(membership)
            cleanup.callback(lambda: outcome.report(self.ending))
        cleanup.callback(self.checkpoints.close)
        cleanup.callback(queue.close, TIMINGS.closing_calls)
        names = "at_rest", "loading", "naming_lost_ps"
        contexts = {name: getattr(self.checkpoints.saver, name) for name in names}
        cleanup.enter_context(attributes_set(PROCESS, report_error=queue.abort, **contexts))

        membership.start(target.spec, saver.ps_is_stopping)
        self.reconciler = ClusterReconciler(
            membership,
            target.spec,
            target.lookup,
            min_workers=options.min_workers,
            connect_timeout=options.connect_timeout,
            worker_timeout=options.worker_timeout,
        )
        cluster_stores().timeout = options.ps_timeout
        ps_memory = target.cluster.ps_memory if target.cluster else None
        variable_registry().attach(strategy, ps_memory, has_store=membership.has_store())
        if options.lazy_updates and not variable_registry().has_store:
            warnings.warn(f"lazy_updates=True has no effect here. {NEEDS_STORE}", stacklevel=3)
        if target.strategy:  # it may have made variables already
            variable_registry().discover()
        self.monitor = Monitor(queue, membership, self.checkpoints)
        cleanup.callback(self.monitor.close)
        before_exit = functools.partial(self.monitor.end_after_sigterm, saver.before_exit)
        self.sigterm = termination.SigtermHandler(before_exit, linger=True)
        cleanup.callback(self.sigterm.close)

    def check_usable(self) -> None:
        """Raises if the client is closed, a ps has failed, or too few workers are live."""
        if self.queue.closed:
            raise closed_error()
        if self.membership.ps_failure or self.membership.shortage:
            self.queue.done()  # if the same error is pending, this is its one raising
            self.membership.raise_if_unusable()

    def _drop_traces(self, captured: list[Any]) -> None:
        """Has each function that captured any of these tensors traced again before its next use."""
        drop_traces_that_capture(captured)
        self.tracer.forget_answers()
        self.epochs.forget_traces()


def _carry_on(error: BaseException) -> bool:
    """The policy of `on_error="continue"`: logs the error, and says if the others may go on."""
    if isinstance(error, ParameterServerFailureError):
        return False
    text = "A closure failed, and the others carry on. %s: %s"
    log = functools.partial(logging.error, text, type(error).__name__, error)
    PROCESS.part(CallbackRunner).submit(log)
    return True


def _notice_new_variables(checkpoints: CheckpointerSet, concrete: ConcreteFunction) -> None:
    """Runs before each new trace is used. By then the model that it trains is complete."""
    checkpoints.notice_new_variables(concrete)
    variable_registry().warn_if_uneven()


def _adapt_keras(options: ClientOptions, cleanup: contextlib.ExitStack) -> None:
    """Has Keras 3 draw other numbers on each worker, and keep its variables in the store."""
    keras = sys.modules.get("keras")  # TensorFlow imports it, unless it is told to use tf-keras
    if not keras or keras.config.backend() != "tensorflow":
        return
    record_automatic_names()
    add_offsets_to_seeds(keras.random.SeedGenerator)
    from psclient.optimizers import updates

    updates.adapt_keras()
    cleanup.enter_context(updates.lazy_updates(options.lazy_updates))
