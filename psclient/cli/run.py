"""`psclient run`, which starts a job, or is one task of a job that a scheduler has started."""

from __future__ import annotations

import argparse
import json
from typing import Any

from absl import logging

import psclient
from psclient.cli import flags, tf_config_task
from psclient.cli.function import FunctionName, print_result
from psclient.cluster.gate.port import check_system
from psclient.cluster.spec import read_tf_config
from psclient.launch.slurm import step as slurm
from psclient.launch.slurm.ranks import SlurmJob, play_part

_DESCRIPTION = """Runs FUNCTION(client) as a job. If TF_CONFIG is set or srun has started this
process, and --on is left out, it is one task of the job: a worker or ps serves until the job is
over, and the chief runs FUNCTION."""
_LOCAL = "To run the whole job on this machine alone, add --on local."


def add_command(commands: argparse._SubParsersAction) -> None:
    """Adds the subcommand and its flags."""
    parser = commands.add_parser("run", help="run a job", description=_DESCRIPTION)
    parser.set_defaults(command=_run)
    flags.add_job_flags(parser)
    add = parser.add_argument_group("when psclient starts the tasks").add_argument
    add("--on", type=str.lower, choices=["local", "ray", "yarn"], help="the engine")
    add("--file", action="append", default=[], help="a file to ship")
    add("--module", action="append", default=[], help="a module to ship")
    add("--environment", help="an interpreter, an archive, or a runtime_env in JSON")
    add("--queue", help="the YARN queue")


def _run(options: argparse.Namespace) -> int:
    if not options.on and (configured := read_tf_config()):
        return tf_config_task.run(options, *configured)
    if not options.on and (slurm.current_step() or slurm.allocated_tasks() > 1):
        return _run_as_rank(options)
    _start_job(options)
    return 0


def _start_job(options: argparse.Namespace) -> None:
    function, tasks = FunctionName.parse(options.function), flags.task_specs(options)
    retries, env = flags.retries(options), flags.environment_variables(options)
    if options.queue and options.on != "yarn":
        logging.warning("--queue does nothing without --on yarn.")
    result = psclient.run(
        function.load(flags.function_arguments(options)),
        tasks,
        on=options.on or "local",
        retries=retries,
        client_options={"variable_partitioner": options.variable_partitioner},
        env=env,
        files=options.file,
        modules=[function.module, *options.module],
        environment=_environment(options),
        queue=options.queue,
    )
    print_result(result)


def _environment(options: argparse.Namespace) -> Any:
    if options.on != "ray" or not options.environment:
        return options.environment
    try:
        return json.loads(options.environment)
    except ValueError as error:
        raise ValueError(f"On Ray, --environment takes a runtime_env in JSON: {error}.") from None


def _run_as_rank(options: argparse.Namespace) -> int:
    """Plays this process's part in a Slurm step, and returns the exit status."""
    if not (step := slurm.current_step()):
        raise ValueError(
            f"Slurm has granted {slurm.allocated_tasks()} tasks, but only srun starts them. Use "
            f"`srun psclient run`. {_LOCAL}"
        )
    flags.refuse(
        options,
        "under srun",
        {
            flags.SIZE_FLAGS: "Slurm sizes the tasks, so give srun --mem-per-cpu, --cpus-per-task "
            "or --gpus-per-task.",
            flags.SHIPPING_FLAGS: "Every node must have your files and your Python already.",
            ("--queue",): "Give srun or sbatch --partition.",
        },
    )
    job = SlurmJob(
        flags.chief_arguments(options),
        _count_ps(options, step.size),
        flags.retries(options),
        flags.scheduled_environment(options),
    )
    check_system()  # now, and not in each attempt
    FunctionName.parse(options.function).make_importable()
    return play_part(step, job)


def _count_ps(options: argparse.Namespace, ranks: int) -> int:
    """Returns the number of ps tasks, after checking that the flags agree with that of ranks."""
    tasks = flags.task_specs(options)
    ps, exact = tasks["ps"].instances, flags.is_given(options, "--workers")
    workers = tasks["worker"].instances if exact else max(ranks - 1 - ps, 1)
    if ranks != 1 + ps + workers:
        raise ValueError(
            f"A chief, {ps} ps and {workers} worker tasks need srun --ntasks={1 + ps + workers}, "
            f"but it has started {ranks}. {_LOCAL}"
        )
    return ps
