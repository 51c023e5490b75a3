"""The client: the one object that a training loop talks to."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from psclient import paths, units
from psclient.checkpoints.checkpointer import Checkpointer
from psclient.checkpoints.warm_start import WarmStartReport
from psclient.core.callbacks import CallbackRunner
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.data.epochs.totals import EpochProgress, EpochResult
from psclient.data.per_worker_dataset import PerWorkerDataset
from psclient.data.sharded import ShardedDataset
from psclient.errors import ParameterServerFailureError
from psclient.internals import ClientInternals, ClientOptions
from psclient.membership import targets
from psclient.membership.job_outcome import Ending
from psclient.observe import timeline
from psclient.observe.diagnosis import Diagnosis
from psclient.observe.progress import epoch_progress, join_progress
from psclient.observe.status import Status
from psclient.process_state import PROCESS
from psclient.program_end import is_clean_exit
from psclient.recovery import ps_failure as recovery
from psclient.rpc.health import DEFAULT_PS_TIMEOUT_SECONDS
from psclient.submit import closures
from psclient.submit.arguments import copy_arrays
from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.coordinator import CoordinatorHooks, attach_coordinator
from psclient.values import per_worker, remote_value
from psclient.values.per_worker import PerWorkerValues
from psclient.values.remote_value import RemoteValue


class Client(CoordinatorHooks):
    """Schedules functions on the workers of a parameter-server cluster.

    One scheduled call of a function is a closure. A closure has settled when it has a result, has
    failed or has been cancelled.

    Every method is safe from any thread, and Ctrl-C interrupts every wait. One client is live in
    a process at a time. At the end of a `with` block the client calls `join` and then `close`. If
    the block raises, it only calls `close`.

    After SIGTERM the client saves its checkpoints, and the process exits with status 143 within 25
    seconds. That needs a client that was made in the main thread.

    Args:
        target: The cluster: a psclient cluster, a `ParameterServerStrategy`, a `ClusterResolver`,
            a `ClusterSpec` or a dict. With `None` it is the one in `TF_CONFIG` or, if that is
            unset, a `LocalCluster` that closes with the client. That is refused under `srun`.
        strategy: Another name for `target`, as the stock coordinator has it.
        variable_partitioner: Splits large variables over the ps tasks. With `"auto"`, psclient
            splits what is large and evens out the tasks' bytes, as it does for Keras 3 variables
            in any case. It may also be one of `tf.distribute.experimental.partitioners`.
        fuse: Whether a worker may run several queued closures in one remote call.
        rewrite: Whether to make `v.assign(v + x)` on a `tf.Variable` atomic, and a lookup in any
            variable move only its rows.
        lazy_updates: Whether a Keras 3 optimizer skips the rows of a table that a batch did not
            use. Momentum, Adam's moments and weight decay then stand still in those rows. By
            default such a row catches up when it is next used, which gives Keras's own result.
        on_error: With `"cancel"`, a closure's error cancels all the others and is raised. With
            `"continue"` it is logged, and fails only that closure and those that need its outputs.
        max_queued: How many closures may await dispatch before `schedule` blocks.
        max_attempts: A closure that has lost this many workers fails with `WorkerLostError`.
        min_workers: How many workers must be live, at the start and later.
        connect_timeout: Seconds to wait for servers to answer: at the start, in `add_worker` and
            in `recover`.
        worker_timeout: Seconds with fewer than `min_workers`, after which closures fail with
            `ClusterUnavailableError`. A closure that needs one lost worker waits as long for it.
        kill_timeout: Seconds that a cancelled call gets to stop. Its worker is then evicted, and
            restarted if the target is a psclient cluster.
        ps_timeout: Seconds for which a ps may pause before it counts as failed. The most is 540,
            and a later client in the same process cannot have a longer one than the first.

    Example:
        ```python
        with psclient.Client() as client:
            with client.strategy.scope():
                steps = tf.Variable(0)

            @tf.function
            def step():
                steps.assign_add(1)

            for _ in range(100):
                client.schedule(step)
            client.join()
            assert steps.numpy() == 100
        ```
    """

    def __new__(cls, target: Any = None, *, strategy: Any = None, **options: Any) -> Client:
        live = PROCESS.client
        # The stock coordinator is one per strategy, and programs written for it rely on that.
        if live and not options and any(live.strategy is given for given in (target, strategy)):
            return live
        return super().__new__(cls)

    def __init__(
        self,
        target: Any = None,
        *,
        strategy: tf.distribute.ParameterServerStrategy | None = None,
        variable_partitioner: Callable[..., Sequence[int]] | str | None = None,
        fuse: bool = True,
        rewrite: bool = True,
        lazy_updates: bool = False,
        on_error: str = "cancel",
        max_queued: int = 65_536,
        max_attempts: int = 4,
        min_workers: int = 1,
        connect_timeout: float = 120.0,
        worker_timeout: float = 600.0,
        kill_timeout: float = 60.0,
        ps_timeout: float = DEFAULT_PS_TIMEOUT_SECONDS,
    ) -> None:
        if self is PROCESS.client:
            return
        if target is not None and strategy is not None:
            raise ValueError("Pass target or strategy, not both.")
        self._options = ClientOptions(
            variable_partitioner=variable_partitioner,
            fuse=fuse,
            rewrite=rewrite,
            lazy_updates=lazy_updates,
            on_error=on_error,
            max_queued=max_queued,
            max_attempts=max_attempts,
            min_workers=min_workers,
            connect_timeout=connect_timeout,
            worker_timeout=worker_timeout,
            kill_timeout=kill_timeout,
            ps_timeout=ps_timeout,
        )
        with PROCESS.client_lock, contextlib.ExitStack() as cleanup:
            if PROCESS.client:
                raise RuntimeError("Another client is live in this process. Close that one first.")
            where = targets.resolve(strategy if target is None else target, cleanup)
            self._internals = internals = ClientInternals(where, self._options, cleanup)
            self._queue, self._membership = internals.queue, internals.membership
            self._monitor = internals.monitor
            self._closed = False
            self._dashboards: dict[tuple[str, int], str] = {}
            attach_coordinator(internals.strategy, self)
            cleanup.callback(where.follow(internals.reconciler.follow, self.close))
            cleanup.enter_context(attributes_set(PROCESS, client=self))
            atexit.register(self._close_at_exit)
            self._cleanup = cleanup.pop_all()

    @property
    def strategy(self) -> tf.distribute.ParameterServerStrategy:
        """The strategy of this cluster. Variables that are made in its scope live on the ps tasks.

        Example:
            ```python
            with client.strategy.scope():
                weights = tf.Variable(tf.zeros([10]))
            assert "/job:ps" in weights.device
            ```
        """
        return self._internals.strategy

    def schedule(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        priority: float = 0,
        worker: int | None = None,
        prefer: int | None = None,
        resources: Mapping[str, float | str] | None = None,
        timeout: float | None = None,
    ) -> RemoteValue:
        """Queues `fn(*args, **kwargs)` to run on some worker, and returns at once.

        The function runs to completion at least once, or its value ends failed or cancelled.
        This blocks only while `max_queued` closures are waiting.

        Args:
            fn: A `tf.function` or a concrete function. A plain callable works too, but slowly.
            args: The positional arguments of `fn`. They may include per-worker values, and the
                `RemoteValue`s of earlier closures.
            kwargs: The keyword arguments of `fn`. They may include the same things as `args`.
            priority: A closure with a higher priority runs first. Equal ones run in the order in
                which they were scheduled.
            worker: The index of the only worker that may run it.
            prefer: The index of a worker to wait for. Another worker runs the closure if that one
                is not live, or has been behind for a second. By default, the preferred worker is
                the one that already has most of the arguments' bytes.
            resources: What its worker must have, such as `{"gpu": 1, "memory": "2 GiB"}`.
            timeout: Seconds that an attempt may take before it fails with `DeadlineExceededError`.

        Returns:
            A `RemoteValue` for the outputs of `fn`.

        Raises:
            NoMatchingWorkerError: No member of the cluster could ever run it.
            The pending error of an earlier closure, once nothing is running. `fn` is then not
                queued, and the error is cleared.

        Example:
            ```python
            double = tf.function(lambda x: 2 * x)
            first = client.schedule(double, args=(tf.constant(3),))
            second = client.schedule(double, args=(first,), priority=1)
            assert second.fetch() == 12
            ```
        """
        self._check_usable()
        closure, outputs = self._internals.closures.make(fn, args, kwargs)
        closures.apply_options(closure, priority, worker, prefer, resources, timeout)
        self._queue.put(closure)
        return RemoteValue(closure, outputs, self._queue)

    def put(self, value: Any, *, worker: int | None = None) -> RemoteValue:
        """Wraps `value` as an argument that is sent to each worker only once, when it is needed.

        The client keeps a copy. The workers' copies are freed when the result is dropped.

        Args:
            value: Tensors, arrays and numbers, in any structure.
            worker: The index of a worker to send it to now. Closures that take it prefer that one.

        Returns:
            A `RemoteValue` to pass to `schedule`.

        Example:
            ```python
            table = client.put(np.arange(100_000))
            pick = tf.function(lambda table, row: table[row])
            assert client.schedule(pick, args=(table, tf.constant(7))).fetch() == 7
            ```
        """
        self._check_open()
        if worker is not None:
            worker = units.check_count("worker", worker, least=0)
        return self._internals.cached_tensors.put(value, worker)

    def join(self, timeout: float | None = None, *, progress: bool = False) -> None:
        """Waits for every closure that was scheduled before this call.

        It also waits for their callbacks, and for any checkpoint that they made due.

        Args:
            timeout: The most seconds to wait. With `None` there is no limit.
            progress: Whether to show a bar, with the rate and the time left. Where stderr is not a
                terminal, that is a plain line every 10 s.

        Raises:
            The first error of any closure, once none of them is running. That clears it.
            FunctionRetryableError: Another thread got that error, or closed the client.
            TimeoutError: `timeout` seconds have passed. The closures carry on.

        Example:
            ```python
            step = tf.function(lambda: tf.random.uniform([]))
            values = [client.schedule(step) for _ in range(10)]
            client.join(timeout=60)
            assert all(value.done() for value in values)
            ```
        """
        deadline = Deadline(timeout)
        self._queue.wait(timeout, join_progress if progress else contextlib.nullcontext)
        self._internals.checkpoints.catch_up(deadline)
        PROCESS.part(CallbackRunner).flush(deadline.remaining())
        self._monitor.tables.warn_now_and_then()

    def done(self) -> bool:
        """Returns whether every closure has settled. It raises a pending error as `join` does.

        Example:
            ```python
            client.schedule(tf.function(lambda: tf.constant(1)))
            print("idle" if client.done() else "busy")
            ```
        """
        return self._queue.done()

    def fetch(self, val: Any) -> Any:
        """Waits, and returns `val` with each `RemoteValue` replaced by its outputs as NumPy values.

        If some of them failed, it raises a real error in preference to a cancellation. It does not
        clear the pending error, so `join` still raises that.

        Args:
            val: A `RemoteValue`, or any structure of lists, tuples and dicts that has some in it.

        Example:
            ```python
            loss = client.schedule(tf.function(lambda: tf.constant(0.5)))
            assert client.fetch({"loss": loss, "epoch": 3}) == {"loss": 0.5, "epoch": 3}
            ```
        """
        return remote_value.fetch(val)

    def cancel_all(self) -> None:
        """Cancels every closure, and waits until none is running. `join` does not raise for it.

        Example:
            ```python
            step = tf.function(lambda: tf.random.uniform([]))
            for _ in range(1000):
                client.schedule(step)
            client.cancel_all()
            assert client.done()
            ```
        """
        self._queue.cancel_all()

    def create_per_worker_dataset(self, dataset_fn: Any) -> PerWorkerDataset:
        """Gives each worker its own copy of a dataset. Pass `iter()` of the result to `schedule`.

        Args:
            dataset_fn: A function that returns a dataset and creates no variable, or a dataset.
                The function may take a `tf.distribute.InputContext`, which says which of how many
                workers it is called for. If it reads those figures, another worker reads the share
                of a lost one, and the data is divided again when a worker is added or removed.

        Example:
            ```python
            dataset = client.create_per_worker_dataset(lambda: tf.data.Dataset.range(8).batch(4))
            step = tf.function(lambda batches: tf.reduce_sum(next(batches)))
            assert client.schedule(step, args=(iter(dataset),)).fetch() == 0 + 1 + 2 + 3
            ```
        """
        self._check_open()
        registry = self._membership.per_worker_registry
        moments = self._internals.checkpoints.moments
        return PerWorkerDataset(dataset_fn, self._internals.strategy, registry, moments)

    def create_per_worker_resource(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> PerWorkerValues:
        """Builds a value on each worker by calling `fn(*args, **kwargs)` once for each.

        The Python code of `fn` runs in the client, and its ops run on the worker. A closure that is
        passed the return value gets its own worker's result, or fails with `InputError` if `fn`
        failed there.

        Args:
            fn: Returns one worker's value: tensors, variables or iterators, in any structure.
            args: The positional arguments of `fn`. They may include other per-worker values.
            kwargs: The keyword arguments of `fn`. They may include other per-worker values too.

        Example:
            ```python
            calls = client.create_per_worker_resource(lambda: tf.Variable(0))
            count = tf.function(lambda calls: calls.assign_add(1))
            assert client.schedule(count, args=(calls,)).fetch() == 1
            ```
        """
        return self._create_replicas(fn, args, kwargs, own_numbers=True)

    def _create_replicas(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, *, own_numbers: bool
    ) -> PerWorkerValues:
        self._check_open()
        given = remote_value.resolve(copy_arrays(closures.check_call(fn, args, kwargs)))

        def build() -> Any:
            args, kwargs = per_worker.replace_with_replicas(given)
            return fn(*args, **kwargs)

        return PerWorkerValues(self._membership.per_worker_registry, build, own_numbers=own_numbers)

    def run_epoch(
        self,
        step_fn: Callable[..., Any],
        sharded_dataset: ShardedDataset,
        *,
        progress: bool | Callable[[EpochProgress], object] | None = None,
    ) -> EpochResult:
        """Runs `step_fn(batch)` for every batch of the dataset, and waits for the end.

        Workers take shards as they need them. Each batch counts exactly once in the result, though
        after a fault its step may have run twice. An epoch that was stopped, by an error or in an
        earlier process, resumes where it was.

        Args:
            step_fn: Traced like a `tf.function`. It returns numbers in any structure, or nothing.
            sharded_dataset: What to read. It also keeps the position, which is how far the epoch
                has got.
            progress: `True` for a bar, or a function that is called now and then in this thread.

        Raises:
            The first error of any closure, as `join` does. It names the shard.

        Example:
            ```python
            data = psclient.ShardedDataset([4, 6], lambda n: tf.data.Dataset.range(n).batch(2))
            result = client.run_epoch(lambda batch: tf.size(batch), data)
            assert (result.batches, result.total) == (5, 10)
            ```
        """
        self._check_usable()
        training = self._monitor.training
        with epoch_progress(progress) as shown, training.following_epoch(shown) as report:
            result = self._internals.epochs.run(step_fn, sharded_dataset, report)
        self._internals.checkpoints.catch_up(Deadline(None))
        self._monitor.tables.warn_now_and_then()
        return result

    def add_worker(
        self, address: str, *, resources: Mapping[str, float | str] | None = None
    ) -> int:
        """Adds a running worker to the cluster, and returns its task index.

        That is the index that its server was started with. If it belongs to a lost worker, this
        tells the client where that worker is now.

        Args:
            address: Where its server listens, as `"host:port"`.
            resources: What it has besides its GPUs, such as `{"memory": "16 GiB", "ssd": 1}`.
                For a worker that is a member already, these replace what it was declared with.

        Example:
            ```python
            address = client.status().workers[1].address
            assert client.add_worker(address, resources={"ssd": 1}) == 1
            ```
        """
        self._check_open()
        declared = None if resources is None else units.parse_resources(resources)
        return self._internals.reconciler.add_worker(address, declared)

    def remove_worker(self, index: int, *, drain: bool = True) -> None:
        """Takes a worker out of the cluster, and returns when its server can be stopped.

        Args:
            index: Its task index.
            drain: Whether to let its current call finish. If not, that call is stopped, and its
                unfinished closures run elsewhere.

        Example:
            ```python
            client.remove_worker(1)
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            client.join()
            assert value.worker == 0
            ```
        """
        self._check_open()
        self._internals.reconciler.remove_worker(index, drain=drain)

    def checkpoint(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | datetime.timedelta | None = None,
        increments: int | datetime.timedelta | Literal[False] | None = None,
        keep: int | None = 3,
        options: tf.train.CheckpointOptions | None = None,
        **trackables: Any,
    ) -> Checkpointer:
        """Sets up checkpoints of `trackables`, which `recover` restores after a ps has failed.

        This call neither saves nor restores: the `Checkpointer` that it returns does. A second call
        for the same directory replaces the first. A run that has not restored the checkpoints that
        it finds there never deletes them.

        Args:
            directory: Where to keep them. If a ps cannot see it, data passes through the client.
                It may be a URL of `s3://`, `gs://` or `hdfs://`.
            every: Saves a full checkpoint after this many closures, or after this much time. The
                last state is then saved too, when the client or the checkpointer is closed.
            increments: How often to save what has changed in between, in the same units, or `False`
                for never. By default that is each minute if `every` is given, and otherwise never.
            keep: How many of the run's newest full checkpoints to keep, each with its increments.
                `None` keeps all.
            options: TensorFlow's options for each save and restore. `save` always returns only
                when its checkpoint is whole.
            **trackables: Variables, models and optimizers, as for `tf.train.Checkpoint`.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            checkpointer = client.checkpoint("checkpoints", every=1000, steps=steps)
            checkpointer.save()
            ```
        """
        self._check_open()
        checkpoints = self._internals.checkpoints
        objects = checkpoints.add(
            directory, trackables, every=every, increments=increments, keep=keep, options=options
        )
        return checkpoints.checkpointer_of(objects)

    def warm_start(
        self, path: str | os.PathLike[str], *, continue_schedules: bool = False, **trackables: Any
    ) -> WarmStartReport:
        """Loads what matches by name from the checkpoint of an earlier model, and writes nothing.

        A table may have other rows than it had, and may be split differently. Each token of a
        vocabulary keeps its row, and each concatenated feature its weights. What is new stays as it
        was initialised. The optimizer's slots and step count are loaded too, but not its learning
        rate, nor the position of a `ShardedDataset`. What is skipped is logged.

        Args:
            path: A checkpoint, or a directory, of which the newest whole chain is read.
            continue_schedules: Whether a learning-rate schedule goes on from the saved step. By
                default it starts again.
            **trackables: Models that have been built, and variables, under the keywords that they
                were saved under.

        Returns:
            A report of what was loaded, skipped and not found, which prints as a list.

        Raises:
            ValueError: Nothing matches, or ids have changed in a way that their rows cannot follow,
                as with another number of hash bins. Nothing is loaded then.
            FileNotFoundError: There is no checkpoint at `path`.
            tf.errors.DataLossError: No checkpoint there is whole.

        Example:
            ```python
            with client.strategy.scope():
                old, grown = tf.Variable(tf.ones([2, 4])), tf.Variable(tf.zeros([3, 4]))
            client.checkpoint("yesterday", table=old).save()
            print(client.warm_start("yesterday", table=grown))
            assert grown.numpy()[:, 0].tolist() == [1, 1, 0]
            ```
        """
        self._check_open()
        checkpoints = self._internals.checkpoints
        return checkpoints.warm_start(path, trackables, continue_schedules=continue_schedules)

    def recover(self, timeout: float | None = None) -> None:
        """Waits for a failed ps to be back, and restores the newest checkpoint in place.

        State that is in no checkpoint, and the position of each `ShardedDataset`, go back to the
        same moment. Variables, traced functions, datasets and tables go on working. Per-worker
        values are built again, and the iterator of a per-worker dataset goes on from about where it
        was at that moment. A variable that is in several directories gets its newest value. After
        a recovery, further calls do nothing until a ps fails again, so every thread that sees the
        failure may call this.

        Args:
            timeout: The most seconds to wait for the ps. With `None` it is `connect_timeout`.

        Raises:
            ParameterServerFailureError: A ps lost state that neither a checkpoint nor the client
                has, and the message names it; or, with no `timeout`, the ps was not back within
                `connect_timeout`.
            TimeoutError: It was not back within `timeout` seconds.
            tf.errors.DataLossError: A directory has checkpoints, but none of them is whole.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            client.checkpoint("checkpoints", steps=steps).save()
            try:
                client.schedule(tf.function(lambda: steps.assign_add(1)))
                client.join()
            except psclient.ParameterServerFailureError:
                client.recover()
            ```
        """
        self._check_open()
        seconds = self._options.connect_timeout if timeout is None else timeout
        try:
            recovery.recover(
                self._membership,
                self._queue.barrier,
                self._internals.checkpoints,
                Deadline(seconds),
            )
        except recovery.PsNotBackError as reason:
            kind = ParameterServerFailureError if timeout is None else TimeoutError
            raise kind(f"Cannot recover after {seconds} s: {reason}.") from None

    def status(self) -> Status:
        """Returns a snapshot of the closures, the workers, the ps tasks and the timers.

        Example:
            ```python
            status = client.status()
            print(status)
            assert status.queued == 0
            ```
        """
        self._check_open()
        return self._monitor.status()

    def diagnose(self, seconds: float = 30.0) -> Diagnosis:
        """Names what has stopped the job or slows it down, with the evidence and a next step.

        Args:
            seconds: How many seconds to look back from the latest call. If nothing has run for
                longer than this, the diagnosis says only that.

        Example:
            ```python
            client.schedule(tf.function(lambda: tf.random.uniform([]))).fetch()
            print(client.diagnose(seconds=10))
            ```
        """
        self._check_open()
        return self._monitor.diagnose(units.check_seconds("seconds", seconds))

    def dashboard(self, port: int = 0, host: str = "127.0.0.1") -> str:
        """Serves a live page, and Prometheus metrics at `/metrics`. Returns the page's URL.

        It is read-only, and ends with the client. It answers only under that URL, whose path cannot
        be guessed, or to a request that has the job's token as a bearer token.

        Args:
            port: The port to listen at. With 0 it takes any free port.
            host: The address to listen at. `"0.0.0.0"` opens it to other machines.

        Example:
            ```python
            print("Watch the job at", client.dashboard())
            ```
        """
        from psclient.observe.dashboard import Dashboard  # most programs never need its imports

        key = host, units.check_count("port", port, least=0)
        with PROCESS.client_lock:
            self._check_open()
            if key not in self._dashboards:
                server = Dashboard(*key, self._monitor)
                self._cleanup.callback(server.close)
                self._dashboards[key] = server.url
            return self._dashboards[key]

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the latest 20,000 calls, with faults and cancellations.

        It works after `close` too.

        Args:
            path: The JSON file to write. Perfetto opens it. It may be a URL that `tf.io.gfile`
                knows.

        Example:
            ```python
            client.schedule(tf.function(lambda: tf.constant(1))).fetch()
            client.export_trace("timeline.json")
            ```
        """
        paths.write_text(path, timeline.timeline_json(self._queue.journal))

    def close(self) -> None:
        """Cancels every closure, and frees what the client has put on the workers.

        It first saves the last state of each checkpointer that has `every`, unless an exception is
        being handled. It may be called again. Values that have settled can still be fetched.

        Servers that were started with `exit_when_done` then exit. If an exception is being handled,
        they exit only when this program has ended with status 0.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            client.join()
            client.close()
            assert value.fetch() == 1
            ```
        """
        if not threading.main_thread().is_alive():  # as in a function of `atexit`
            self._close_at_exit()
        else:
            self._close(Ending.UNDECIDED if sys.exc_info()[1] else Ending.SUCCEEDED)

    def __enter__(self) -> Client:
        self._check_open()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *_: object) -> None:
        ending = Ending.FAILED
        try:
            if error is None and not self._closed:
                self.join()
            if error is None or is_clean_exit(error):
                ending = Ending.SUCCEEDED
        finally:
            self._close(ending)

    def _close(self, ending: Ending) -> None:
        try:
            failed_uncaught = ending is Ending.AT_EXIT and hasattr(sys, "last_value")
            if ending in (Ending.SUCCEEDED, Ending.AT_EXIT) and not failed_uncaught:
                self._internals.checkpoints.save_at_end()
        except BaseException:
            ending = Ending.FAILED
            raise
        finally:
            self._shut_down(ending)

    def _shut_down(self, ending: Ending) -> None:
        sigterm = self._internals.sigterm
        sigterm.close()  # first, because a save that SIGTERM has begun needs all the rest
        with PROCESS.client_lock:
            self._internals.ending = Ending.FAILED if sigterm.received else ending
            if ending is not Ending.SUCCEEDED:
                uncaught = getattr(sys, "last_value", None)
                self._monitor.note_ending_error(sys.exc_info()[1] or uncaught)
            self._closed = True
            atexit.unregister(self._close_at_exit)
            self._cleanup.close()

    def _close_at_exit(self) -> None:
        self._close(Ending.AT_EXIT)

    def _check_usable(self) -> None:
        self._check_open()
        self._internals.check_usable()

    def _check_open(self) -> None:
        if self._closed:
            raise closed_error()


ParameterServerClient = Client


def internals_of(client: Client) -> ClientInternals:
    """Returns the components of `client`. As a function, it stays out of the client's API."""
    return client._internals
