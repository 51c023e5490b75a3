"""The `psclient` command, whose subcommands `serve` and `run` call the functions of those names."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from absl import logging
from absl.flags import argparse_flags

import psclient
from psclient.clusters.spec import read_tf_config

_RUN_HELP = """Runs FUNCTION(client) as a job. If TF_CONFIG is set and --on is not, this process is
one task of a job that something else has started: a worker or ps serves until the job has
succeeded, and the chief runs FUNCTION."""


class _DefaultSize(str):
    """The value of `--memory` when it is left out. Its type tells it from one that was given."""


def main(argv: list[str] | None = None) -> int:
    """Runs the command with `argv`, by default `sys.argv[1:]`, and returns its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    logging.use_absl_handler()
    logging.set_verbosity(logging.INFO)
    try:
        options.command(options)
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError) as error:
        if error.__cause__ or options.began:  # the user's code raised it, so show the traceback
            raise
        parser.exit(2, f"psclient: {error}\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(prog="psclient", inherited_absl_flags=None)
    parser.add_argument("--version", action="version", version=f"psclient {psclient.__version__}")
    parser.set_defaults(began=False)
    commands = parser.add_subparsers(
        required=True, metavar="{serve,run}", parser_class=argparse.ArgumentParser
    )

    serve = commands.add_parser("serve", help="be one worker or ps; defaults come from TF_CONFIG")
    serve.set_defaults(command=_serve)
    serve.add_argument("--cluster", type=json.loads, help='JSON: {"worker": ["host:port"], ...}')
    serve.add_argument("--job", choices=["worker", "ps"])
    serve.add_argument("--index", type=int)
    serve.add_argument("--exit-when-done", action="store_true", help="exit when the job succeeds")

    run = commands.add_parser("run", help="run a job", description=_RUN_HELP)
    run.set_defaults(command=_run)
    run.add_argument("function", metavar="FUNCTION", help="file.py:name or package.module:name")
    run.add_argument("--on", type=str.lower, choices=["local", "ray", "yarn"])
    run.add_argument("--workers", type=int, default=2)
    run.add_argument("--ps", type=int, default=1)
    run.add_argument(
        "--memory", default=_DefaultSize("2 GiB"), help="for each task, in MiB or with a unit"
    )
    run.add_argument("--vcores", type=int, default=1, help="for each task")
    run.add_argument("--gpus", type=int, default=0, help="for each worker")
    run.add_argument(
        "--variable-partitioner", choices=["auto"], help="spread large variables over the ps tasks"
    )
    run.add_argument("--retries", type=int, default=0)
    run.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
    run.add_argument("--file", action="append", default=[], help="a file to ship")
    run.add_argument("--module", action="append", default=[], help="a module to ship")
    run.add_argument("--environment", help="an interpreter, an archive, or a runtime_env in JSON")
    run.add_argument("--queue", help="the YARN queue")
    return parser


def _serve(options: argparse.Namespace) -> None:
    psclient.serve(
        options.cluster, options.job, options.index, exit_when_done=options.exit_when_done
    )


def _run(options: argparse.Namespace) -> None:
    """Starts a whole job, or plays this process's part in the job that `TF_CONFIG` describes."""
    configured = None if options.on else read_tf_config()
    if configured and configured[1] and not configured[0].keys() & {"chief", "master"}:
        logging.warning('TF_CONFIG has no "chief", so the function must be run somewhere else.')
    role = configured[1].job if configured and configured[1] else "chief"
    if role in ("worker", "ps"):
        return psclient.serve(exit_when_done=True)
    if role not in ("chief", "master"):
        return logging.info('A "%s" task has nothing to do here.', role)
    module, train_fn = _load_function(options.function)
    if not configured:
        return _print_result(
            psclient.run(train_fn, modules=[module, *options.module], **_run_arguments(options))
        )
    from psclient.membership import connection

    with psclient.Client(variable_partitioner=options.variable_partitioner) as client:
        options.began = True
        result = train_fn(client)
        client.join()
        _print_result(result)
    connection.disconnect(configured[0])  # the servers are about to exit


def _print_result(result: Any) -> None:
    if result is not None:
        print(result)


def _load_function(function: str) -> tuple[str, Any]:
    """Imports "file.py:name" or "module:name", and returns the module's name and the function."""
    module, _, name = function.rpartition(":")
    if not module or not name:
        raise ValueError(f"Name the function as file.py:name or module:name, not {function!r}.")
    folder = Path(module).parent if module.endswith(".py") else Path()
    if module.endswith(".py") and not Path(module).is_file():
        raise FileNotFoundError(f"There is no file {module}.")
    module = Path(module).stem if module.endswith(".py") else module
    sys.path.insert(0, str(folder.absolute()))
    if not importlib.util.find_spec(module):
        raise ValueError(f"There is no module {module!r}.")
    try:
        loaded = importlib.import_module(module)
    except Exception as error:
        raise ImportError(f"{module} raised an error while it was imported.") from error
    if not hasattr(loaded, name):
        raise ValueError(f"{module} has no function {name!r}.")
    return module, getattr(loaded, name)


def _run_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Turns the flags of `psclient run` into keyword arguments for `run`."""
    memory = int(options.memory) if options.memory.isdecimal() else options.memory
    if isinstance(memory, _DefaultSize):
        memory = psclient.TaskSpec().memory
    sizes = {"chief": (1, 0), "worker": (options.workers, options.gpus), "ps": (options.ps, 0)}
    if bare := [pair for pair in options.env if "=" not in pair]:
        raise ValueError(f"--env takes NAME=VALUE, not {bare[0]!r}.")
    as_json = options.on == "ray" and options.environment
    return {
        "tasks": {
            j: psclient.TaskSpec(n, memory, options.vcores, g) for j, (n, g) in sizes.items()
        },
        "on": options.on or "local",
        "retries": options.retries,
        "client_options": {"variable_partitioner": options.variable_partitioner},
        "env": dict(pair.split("=", 1) for pair in options.env),
        "files": options.file,
        "environment": json.loads(options.environment) if as_json else options.environment,
        "queue": options.queue,
    }
