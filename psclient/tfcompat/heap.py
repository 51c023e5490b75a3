"""The one place that searches Python's heap, for objects that TensorFlow keeps no list of.

A search takes about a tenth of a second, so it is made only where nothing else can find an object:

- Lookup tables, and variables made outside `strategy.scope()` or before the client, pass through
  no hook when they are made. The variable registry looks for them.
- A lookup table or per-worker variable that was made before the client remembers the former
  coordinator. `attach_coordinator` looks for those.
- Each trace keeps its own reference to the handles that it captured. When a ps has restarted, those
  references must be replaced, and nothing leads from a variable to the traces that use it.
- A restore that changes a vocabulary, or the like, must find the traces that hold the old one.
- The layers that Keras named before the first client must be told from those that the user names.
- An export must find the partitioned variable that a part belongs to, and the `tf.function` that a
  trace came from.

Covered by `tests/tfcompat/test_heap.py`.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any


def instances_of(kinds: type | tuple[type, ...]) -> list[Any]:
    """Returns every live object of these classes, and of the classes that inherit from them."""
    classes, unvisited = {}, list(kinds) if isinstance(kinds, tuple) else [kinds]
    while unvisited:
        kind = unvisited.pop()
        classes[id(kind)] = kind
        unvisited += type.__subclasses__(kind)
    # Not `gc.get_objects`, whose list would refer to a tuple that another thread is still filling,
    # and so make that fail. See `test_a_search_does_not_disturb_another_thread`. And not
    # `isinstance`, which would wake every lazy module and trip over every dead proxy.
    return [each for each in gc.get_referrers(*classes.values()) if id(type(each)) in classes]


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
