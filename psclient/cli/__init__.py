"""The `psclient` command. Each subcommand has a module, with a function `add_command`."""

from __future__ import annotations

import argparse
import os

from absl import logging
from absl.flags import argparse_flags

import psclient
from psclient.cli import manifest, run, serve


def main(argv: list[str] | None = None) -> int:
    """Runs the command with `argv`, by default `sys.argv[1:]`, and returns its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # as a fork server does
    logging.use_absl_handler()
    logging.set_verbosity(logging.INFO)
    try:
        return options.command(options) or 0
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError) as error:
        if error.__cause__ or options.began:  # the user's code raised it, so show the traceback
            raise
        parser.exit(2, f"psclient: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(prog="psclient", inherited_absl_flags=None)
    parser.add_argument("--version", action="version", version=f"psclient {psclient.__version__}")
    parser.set_defaults(began=False)
    commands = parser.add_subparsers(required=True, parser_class=argparse.ArgumentParser)
    serve.add_command(commands)
    run.add_command(commands)
    manifest.add_command(commands)
    commands.metavar = "{" + ",".join(commands.choices) + "}"
    return parser
