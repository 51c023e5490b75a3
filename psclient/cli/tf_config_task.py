"""`psclient run` as the one task of a job that `TF_CONFIG` names."""

from __future__ import annotations

import argparse

from absl import logging

import psclient
from psclient.cli import flags
from psclient.cli.function import FunctionName, print_result
from psclient.clusters.spec import Spec, Task


def run(options: argparse.Namespace, spec: Spec, task: Task | None) -> int:
    """Serves, or runs the function, and returns the exit status."""
    role = task.job if task else "chief"
    if role in ("worker", "ps"):
        psclient.serve(exit_when_done=True)
    elif role in ("chief", "master"):
        _train(options, spec)
    else:
        logging.info('A "%s" task has nothing to do here.', role)
    return 0


def _train(options: argparse.Namespace, spec: Spec) -> None:
    train_fn = FunctionName.parse(options.function).load(flags.function_arguments(options))
    from psclient.membership import connection

    with psclient.Client(variable_partitioner=options.variable_partitioner) as client:
        options.began = True
        result = train_fn(client)
        client.join()
        print_result(result)
    connection.disconnect(spec)  # the servers are about to exit
