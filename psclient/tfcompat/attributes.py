"""Changing some attributes of an object for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def attributes_set(holder: object, **values: Any) -> Iterator[None]:
    """Gives some attributes of `holder` other values, and puts the earlier ones back afterwards."""
    before = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)
