"""Searching the heap for objects that TensorFlow keeps no list of."""

from __future__ import annotations

import gc
from typing import Any


def instances_of(kinds: type | tuple[type, ...]) -> list[Any]:
    # Not `isinstance`, which would wake every lazy module and trip over every dead proxy.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
