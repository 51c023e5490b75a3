"""`psclient manifest`, which prints the Kubernetes objects that run a job."""

from __future__ import annotations

import argparse
import re

from psclient.cli import flags
from psclient.cli.function import FunctionName
from psclient.job.kubernetes import Manifest

_DESCRIPTION = """Prints the YAML of a job that runs FUNCTION(client) on Kubernetes, for `kubectl
create -f`. The image must have psclient and FUNCTION, which need not be on this machine."""


def add_command(commands: argparse._SubParsersAction) -> None:
    """Adds the subcommand and its flags."""
    parser = commands.add_parser(
        "manifest", help="print a job for Kubernetes", description=_DESCRIPTION
    )
    parser.set_defaults(command=_print_manifest)
    flags.add_job_flags(parser)
    add = parser.add_argument_group("Kubernetes").add_argument
    add("--image", required=True, help="the container image of every pod")
    add("--name", help="the start of every object's name; by default, that of FUNCTION's module")
    add(
        "--volume",
        action="append",
        default=[],
        metavar="CLAIM:PATH",
        help="a PersistentVolumeClaim that every pod mounts",
    )


def _print_manifest(options: argparse.Namespace) -> None:
    module = FunctionName.parse(options.function).module
    manifest = Manifest(
        name=_default_name(module) if options.name is None else options.name,
        image=options.image,
        command=["psclient", *flags.chief_arguments(options)],
        tasks=flags.task_specs(options),
        retries=flags.retries(options),
        env=flags.environment_variables(options),
        volumes=_volumes(options.volume),
    )
    print(manifest.to_yaml(), end="")


def _default_name(module: str) -> str:
    return re.sub(r"[._ ]+", "-", module.lower()).strip("-")


def _volumes(pairs: list[str]) -> dict[str, str]:
    """Returns the claim of each `--volume`, by its path."""
    volumes = {}
    for pair in pairs:
        claim, colon, path = pair.partition(":")
        if not colon:
            raise ValueError(f"--volume takes CLAIM:PATH, not {pair!r}.")
        if (path := path.rstrip("/") or path) in volumes:
            raise ValueError(f"--volume gives the path {path!r} twice.")
        volumes[path] = claim
    return volumes
