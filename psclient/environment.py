"""Changing an environment variable only while TensorFlow reads it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def restored(name: str) -> Iterator[None]:
    """Puts a variable back as it was when the block ends, so that no child inherits a change."""
    before = os.environ.get(name)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
