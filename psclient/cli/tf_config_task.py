"""`psclient run` as the one task of a job that `TF_CONFIG` names."""

from __future__ import annotations

import argparse
import os
import re

from absl import logging

import psclient
from psclient.cli import flags
from psclient.cli.function import FunctionName, print_result
from psclient.cluster.spec import Spec, Task, acts_as_chief, parse_spec, tf_config_is_sparse
from psclient.launch import context
from psclient.launch.engines.local import start_own_worker

# How long the chief waits for its servers. A pod may need a new node, and then its image.
_WAIT_SECONDS = 1800.0
_SLURM_WAIT_SECONDS = 300.0  # where psclient starts each server itself, on a node that is ready
_READ_AT_START = re.compile(r"(PYTHON|LD_|MALLOC_|GLIBC_).*")


def run(options: argparse.Namespace, spec: Spec, task: Task | None) -> int:
    """Serves, or runs the function, and returns the exit status."""
    task = task or Task("chief", 0)
    function = FunctionName.parse(options.function)
    _refuse_what_the_scheduler_decides(options)
    _check_counts(options, spec, task)
    _set_environment(flags.scheduled_environment(options))
    if spec.get("chief") and spec.get("master"):
        raise ValueError(
            'TF_CONFIG has a "chief" and a "master", which would both train. Keep one.'
        )
    function.make_importable()  # in a worker too, which may be sent a generator from that module
    if _trains(spec, task):
        _train(options, spec, task, function)
    elif task.job in ("worker", "ps"):
        psclient.serve(exit_when_done=True)
    else:
        logging.info('A "%s" task has nothing to do here.', task.job)
    return 0


def _train(options: argparse.Namespace, spec: Spec, task: Task, function: FunctionName) -> None:
    if task.job == "worker":  # now, so that both processes load TensorFlow at the same time
        start_own_worker(spec)
    timeout = _SLURM_WAIT_SECONDS if context.is_task() else _WAIT_SECONDS
    if not context.is_task():
        context.set_current_task(context.TaskContext("chief", 0, 0, spec))
    train_fn = function.load(flags.function_arguments(options))
    from psclient.membership import connection

    partitioner = options.variable_partitioner
    with psclient.Client(
        variable_partitioner=partitioner, connect_timeout=timeout, worker_timeout=timeout
    ) as client:
        options.began = True
        result = train_fn(client)
        client.join()
        print_result(result)
    connection.disconnect(spec)  # the servers are about to exit


def _trains(spec: Spec, task: Task) -> bool:
    """Returns whether this task runs the function. Raises if it should, but has no cluster."""
    if not acts_as_chief(spec, task):
        return False
    if task.job == "worker" and sum(map(len, spec.values())) == 1:
        logging.warning("TF_CONFIG has no other task, so the function must be run somewhere else.")
        return False
    parse_spec(spec)
    return True


def _refuse_what_the_scheduler_decides(options: argparse.Namespace) -> None:
    flags.refuse(
        options,
        "with TF_CONFIG",
        {
            flags.SIZE_FLAGS: "Whatever starts the tasks sizes them.",
            flags.SHIPPING_FLAGS: "Every task must have your files and your Python already.",
            ("--queue",): "Whatever starts the tasks places them.",
        },
    )
    if flags.retries(options):
        raise ValueError(
            "--retries cannot be used with TF_CONFIG. Have the scheduler restart the chief, as "
            "Kubernetes does with backoffLimit. The servers wait for it."
        )


def _check_counts(options: argparse.Namespace, spec: Spec, task: Task) -> None:
    """Raises if `--workers` or `--ps` disagrees with the cluster."""
    wanted = flags.task_specs(options)
    if tf_config_is_sparse():
        reason = "The job uses as many workers as there are at each moment."
        flags.refuse(options, "with a sparseCluster", {("--workers",): reason})
    for job, flag in ("worker", "--workers"), ("ps", "--ps"):
        # A server may be told of no task but itself. The chief checks the flag in any case.
        known = task.job not in ("worker", "ps") or (spec.get("worker") and spec.get("ps"))
        count = len(spec.get(job, ()))
        if known and count and flags.is_given(options, flag) and wanted[job].instances != count:
            raise ValueError(f"{flag} is {wanted[job].instances}, but TF_CONFIG has {count}.")


def _set_environment(env: dict[str, str]) -> None:
    for name, value in env.items():
        if _READ_AT_START.match(name) and os.environ.get(name) != value:
            raise ValueError(
                f"--env cannot set {name} with TF_CONFIG, since a process reads it as it starts. "
                "Set it where TF_CONFIG is set."
            )
    os.environ.update(env)
