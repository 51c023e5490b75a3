"""Paths that users give, in the form in which other tasks can use them."""

from __future__ import annotations

import os


def is_url(path: str) -> bool:
    """Returns whether `path` names a file system, as "gs://bucket/name" does."""
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns a path that means the same on a task with another working directory."""
    text = os.fspath(path)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))
