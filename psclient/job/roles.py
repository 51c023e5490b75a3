"""What the tasks of a job do, other than serving. Each imports only what it needs."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from psclient.clusters.base import Cluster
from psclient.clusters.process.task_pipe import TaskPipe
from psclient.clusters.spec import Spec, Task, split_address
from psclient.job import context

_CHECKPOINT_POLL_SECONDS = 0.2


class _ChiefCluster(Cluster):
    """The cluster as the chief sees it. The caller of `run` owns it, and says what changes."""

    def __init__(self, pipe: TaskPipe, resources: dict[str, float]) -> None:
        super().__init__()
        self._pipe = pipe
        self._resources = resources
        self._spec = pipe.receive()
        threading.Thread(target=self._follow_spec, name="psclient-spec", daemon=True).start()

    @property
    def spec(self) -> Spec:
        return self._spec

    def close(self) -> None:
        """The caller ends the tasks."""

    def _follow_spec(self) -> None:
        while True:
            self._spec = self._pipe.receive()

    def _replace(self, task: Task) -> None:
        self._pipe.send("replace", task)

    def _worker_resources(self) -> dict[str, float]:
        return self._resources


def run_chief(
    pipe: TaskPipe, attempt: int, pickled_train_fn: bytes, resources: dict[str, float]
) -> None:
    from psclient.client import Client

    pipe.announce_started()
    cluster = _ChiefCluster(pipe, resources)
    with _running_user_code(pipe, attempt, cluster.spec):
        train_fn, options = pickle.loads(pickled_train_fn)
        with Client(cluster, **options) as client:
            pipe.send("training")
            result = _pickle("train_fn", train_fn(client))
        pipe.send("result", result)


def run_evaluator(
    pipe: TaskPipe, attempt: int, pickled_evaluate_fn: bytes, directory: str, seen: set[str]
) -> None:
    """Evaluates each checkpoint that is not in `seen`, until it is told that there are no more."""
    import tensorflow as tf

    pipe.announce_started()
    with _running_user_code(pipe, attempt, {}):
        (evaluate_fn,), last_round = pickle.loads(pickled_evaluate_fn), False
        while True:
            state = tf.train.get_checkpoint_state(directory)
            for path in state.all_model_checkpoint_paths if state else ():
                began = time.monotonic()
                try:
                    if path not in seen and tf.io.gfile.exists(f"{path}.index"):
                        seen.add(path)
                        result = _pickle("evaluate_fn", evaluate_fn(path))
                        pipe.send("evaluated", (path, result, time.monotonic() - began))
                except (tf.errors.NotFoundError, OSError, ValueError):
                    if tf.io.gfile.exists(f"{path}.index"):
                        raise
                    print(f"{path} was deleted while it was being evaluated.", file=sys.stderr)
            if last_round:
                return
            last_round = pipe.receive(_CHECKPOINT_POLL_SECONDS) is not None


def run_tensorboard(pipe: TaskPipe, directory: str) -> None:
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(logdir=directory, host=pipe.host, port=0, load_fast="false")
    url = board.launch()
    print(f"TensorBoard is at {url}", file=sys.stderr)
    pipe.announce_started(int(url.rstrip("/").rpartition(":")[2]))
    threading.Event().wait()


def run_module(pipe: TaskPipe, attempt: int, module: str, ranks: list[Task]) -> None:
    """Holds a port until every task has one, and then runs `module` in a new interpreter."""
    with socket.create_server((pipe.host, 0)) as reserved:
        pipe.announce_started(reserved.getsockname()[1])
        spec = pipe.receive()
    rank, (host, port) = ranks.index(pipe.task), split_address(spec[ranks[0].job][0])
    cluster = {job: list(tasks.values()) for job, tasks in spec.items()}
    task = {"type": pipe.task.job, "index": pipe.task.index}
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(len(ranks)),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        TF_CONFIG=json.dumps({"cluster": cluster, "task": task}),
    )
    context.set_current_task(context.TaskContext(*pipe.task, attempt, spec, rank))
    # By its path if possible, since `-m` would prefer a namesake in the working directory.
    found = None if "." in module else importlib.util.find_spec(module)
    is_file = found and found.has_location and not found.submodule_search_locations
    arguments = [str(found.origin)] if found and is_file else ["-m", module]
    status = subprocess.call([sys.executable, *arguments])
    os._exit(status if status >= 0 else 128 - status)


@contextlib.contextmanager
def _running_user_code(pipe: TaskPipe, attempt: int, spec: Spec) -> Iterator[None]:
    """Sets `current_task`, and sends any error to the caller."""
    context.set_current_task(context.TaskContext(*pipe.task, attempt, spec))
    try:
        yield
    except BaseException as error:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = _pickle("", error) if isinstance(error, Exception) else None
        pipe.send("error", (pickled, traceback.format_exc()))


def _pickle(function: str, result: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise TypeError(f"What {function} returned cannot be pickled: {error}") from None
