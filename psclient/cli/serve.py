"""`psclient serve`, which runs one worker or ps."""

from __future__ import annotations

import argparse
import json

import psclient


def add_command(commands: argparse._SubParsersAction) -> None:
    """Adds the subcommand and its flags."""
    parser = commands.add_parser("serve", help="be one worker or ps; defaults come from TF_CONFIG")
    parser.set_defaults(command=_serve)
    parser.add_argument("--cluster", type=json.loads, help='JSON: {"worker": ["host:port"], ...}')
    parser.add_argument("--job", choices=["worker", "ps"])
    parser.add_argument("--index", type=int)
    parser.add_argument("--exit-when-done", action="store_true", help="exit when the job succeeds")


def _serve(options: argparse.Namespace) -> None:
    psclient.serve(
        options.cluster, options.job, options.index, exit_when_done=options.exit_when_done
    )
