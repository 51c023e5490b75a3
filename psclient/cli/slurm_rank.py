"""`psclient run` as one of the processes that Slurm's `srun` has started."""

from __future__ import annotations

import argparse

from psclient.cli import flags
from psclient.cli.function import FunctionName
from psclient.cluster.gate.port import check_system
from psclient.launch.slurm import step as slurm
from psclient.launch.slurm.ranks import SlurmJob, play_part

_LOCAL = "To run the whole job on this machine alone, add --on local."


def applies() -> bool:
    """Returns whether Slurm has started this process, or has granted it several tasks."""
    return bool(slurm.current_step()) or slurm.allocated_tasks() > 1


def run(options: argparse.Namespace) -> int:
    """Plays this rank's part, and returns the exit status."""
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
