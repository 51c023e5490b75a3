"""`run`, which checks its arguments and makes attempts at the job until one succeeds."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from absl import logging

from psclient import units
from psclient.cluster.gate import tokens
from psclient.launch.attempt import JobEvent, make_attempts
from psclient.launch.engine import START_TIMEOUT, ClusterSetup, engine_maker
from psclient.launch.plan import make_plan
from psclient.launch.shipped_files import ShippedFiles
from psclient.launch.slurm import step as slurm
from psclient.launch.task_spec import TaskSpec


def run(
    train_fn: Callable[..., Any] | None = None,
    tasks: Mapping[str, TaskSpec | int] | None = None,
    *,
    on: str | None = None,
    retries: int = 0,
    client_options: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    files: Any = None,
    modules: Any = None,
    environment: Any = None,
    queue: str | None = None,
    evaluate_fn: Callable[[str], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    task_module: Any = None,
    monitor: Callable[[JobEvent], object] | None = None,
    start_timeout: float = START_TIMEOUT,
    **engine_options: Any,
) -> Any:
    """Runs a whole job: starts its tasks, calls `train_fn(client)` in the chief, and cleans up.

    What the tasks print appears here, marked by task. A worker or ps that dies is replaced. While a
    task has not started, a warning says every 30 seconds which one it is, and why.

    Args:
        train_fn: A function that takes a connected `Client`. It and its result are pickled.
        tasks: A `TaskSpec` or a count for each of `"chief"`, `"worker"`, `"ps"`, `"evaluator"` and
            `"tensorboard"`. The default is two workers and one ps. The chief may be left out.
        on: The engine: `"local"`, which is the default, `"ray"` or `"yarn"`. It must be given in a
            process that is one of several of an `srun`, since each would run a job of its own.
        retries: How many times to try again after a failure, each time with fresh tasks.
        client_options: Keyword arguments for the chief's `Client`.
        env: Environment variables for every task.
        files: Paths to put in each task's working directory, or a dict from name to path.
        modules: Modules to ship to the tasks, or their names.
        environment: The tasks' Python: an interpreter's path locally, a `runtime_env` on Ray, and
            an archive or an interpreter's path on YARN.
        queue: The YARN queue. Other engines have none, and ignore it.
        evaluate_fn: A function that the evaluator calls with the path of each new checkpoint.
        checkpoint_dir: The directory that the evaluator and TensorBoard watch.
        task_module: A module's name or file, to run in each task in place of a TensorFlow server.
        monitor: A function that this thread calls with each `JobEvent`. If it raises, the job ends.
        start_timeout: How many seconds to wait for the tasks to start.
        **engine_options: The other options of `RayCluster` or `YarnCluster`.

    Returns:
        What `train_fn` returned, or `None` if there is no `train_fn`.

    Raises:
        Exception: The error of the last attempt, with the task's traceback as its `__cause__`.
        TimeoutError: A task did not start in time.

    Example:
        ```python
        def train(client):
            import tensorflow as tf

            with client.strategy.scope():
                steps = tf.Variable(0)
            step = tf.function(lambda: steps.assign_add(1))
            for _ in range(10):
                client.schedule(step)
            client.join()
            return steps.numpy()

        assert psclient.run(train, {"worker": 2, "ps": 1}, on="local", retries=1) == 10
        ```
    """
    if on is None:
        on = "local"
        slurm.refuse_private_cluster("psclient.run", 'pass on="local"')
        if os.environ.get("TF_CONFIG", "").strip():
            logging.warning(
                "psclient.run starts tasks of its own on this machine. To use those of TF_CONFIG, "
                "give each the command `psclient run FILE:FUNCTION`."
            )
    retries = units.check_count("retries", retries, least=0)
    if monitor is not None and not callable(monitor):
        raise ValueError(f"monitor must be a function of one event, not {monitor!r}.")
    shipped = ShippedFiles(files, modules)
    plan = make_plan(
        train_fn, tasks, client_options, task_module, evaluate_fn, checkpoint_dir, shipped
    )
    preload = () if plan.module else ("psclient.cluster.server", "psclient.client")
    env = tokens.delivered(units.check_env(env), tokens.given() or tokens.new())
    setup = ClusterSetup(plan.tasks, shipped, env, environment, queue, start_timeout, preload)
    return make_attempts(plan, engine_maker(on, engine_options), setup, retries, monitor)
