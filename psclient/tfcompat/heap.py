"""The one place that searches Python's heap, for objects that TensorFlow keeps no list of.

A search takes about a tenth of a second, so it is made only where nothing else can find an object:

- Lookup tables, and variables made outside `strategy.scope()` or before the client, pass through
  no hook when they are made. The variable registry looks for them.
- A lookup table or per-worker variable that was made before the client remembers the former
  coordinator. `attach_coordinator` looks for those.
- Each trace keeps its own reference to the handles that it captured. When a ps has restarted, those
  references must be replaced, and nothing leads from a variable to the traces that use it.
- An export must find the partitioned variable that a part belongs to, and the `tf.function` that a
  trace came from.

Covered by `tests/tfcompat/test_heap.py`.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from itertools import compress
from typing import Any


def instances_of(kinds: type | tuple[type, ...]) -> list[Any]:
    """Returns every live object of these classes, and of the classes that inherit from them."""
    wanted, unvisited = set(), list(kinds) if isinstance(kinds, tuple) else [kinds]
    while unvisited:
        wanted.add(id(kind := unvisited.pop()))
        unvisited += type.__subclasses__(kind)
    # Not `isinstance`, which would wake every lazy module and trip over every dead proxy. It is
    # also slow for abstract classes, and there are about a million objects.
    everything = gc.get_objects()
    return list(compress(everything, map(wanted.__contains__, map(id, map(type, everything)))))


def replace_references(old: Sequence[Any], new: Sequence[Any]) -> None:
    """Makes each list, dict and attribute that holds `old[i]` hold `new[i]`."""
    replacements = {id(before): after for before, after in zip(old, new, strict=True)}
    for referrer in gc.get_referrers(*old) if old else ():
        if referrer is old:
            continue
        if not issubclass(type(referrer), list | dict):
            referrer = getattr(referrer, "__dict__", {})
        items = enumerate(referrer) if isinstance(referrer, list) else referrer.items()
        for key, held in list(items):
            if id(held) in replacements:
                referrer[key] = replacements[id(held)]
