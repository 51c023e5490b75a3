"""`psclient manifest`, which prints the Kubernetes objects that run a job."""

from __future__ import annotations

import argparse
import io
import os
import re
import stat
import sys

from psclient.cli import flags
from psclient.cli.function import FunctionName
from psclient.launch.kubernetes import Manifest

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
    add(
        "--token-secret",
        metavar="NAME",
        help="a Secret of yours, whose key `token` has the job's token; by default one is printed",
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
        token_secret=options.token_secret,
    )
    if options.token_secret is None:
        _hide_output_file()
    print(manifest.to_yaml(), end="")


def _hide_output_file() -> None:
    """Lets only its owner read the file that stdout leads to, which is about to get a token."""
    try:
        descriptor = sys.stdout.fileno()
    except io.UnsupportedOperation:
        return
    if stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
        try:
            os.fchmod(descriptor, mode & 0o700)
        except OSError as error:
            raise PermissionError(
                f"The manifest has the job's token, and its file cannot be hidden from other users "
                f"({error.strerror}). Pipe it to kubectl, or use --token-secret."
            ) from None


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
