"""Knowing a layer that has no name by what feeds it, in a functional model.

Its place among equals, as in "dense[2 of 3]", changes when a feature brings layers of its own.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence

from psclient.checkpoints.layouts import Layout
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.names import LiveItem, Name


def pair_by_sources(
    layouts: Mapping[LiveItem, Layout],
    saved: Mapping[SavedItem, Sequence[int]],
    pairs: dict[LiveItem, SavedItem],
) -> None:
    """Adds to `pairs` the weights that share more sources with each other than with any rival.

    Args:
        saved: The shape of each saved weight that has a layout and is not in `pairs`.
    """
    names = {live.name.path: item.name.path for live, item in pairs.items()}
    ours: dict[str, list[LiveItem]] = collections.defaultdict(list)
    theirs: dict[str, list[SavedItem]] = collections.defaultdict(list)
    left = [live for live in layouts if live not in pairs]
    for live in left:
        ours[_role(live.name)].append(live)
    for each in saved:
        theirs[_role(each.name)].append(each)
    by_path = {item.name.path: item for item in saved}

    def likeness(live: LiveItem, item: SavedItem) -> float:
        now, before = layouts[live], item.layout or Layout()
        by_feature = now.columns or (now.rows and len(live.thing.shape) == 1)
        if not by_feature and list(live.thing.shape[-1:]) != list(saved[item][-1:]):
            return 0
        sources = {names.get(name, f"+{name}") if "/" in name else name for name in now.sources}
        return len(sources.intersection(before.sources)) / len(sources.union(before.sources))

    for live in left:  # each comes after those that feed it
        rivals, candidates = ours[_role(live.name)], theirs[_role(live.name)]
        item = by_path.get(live.name.path)
        if not (item in candidates and item and likeness(live, item) == 1):
            item = max(candidates, key=lambda each: likeness(live, each), default=None)
            if not item or not (best := likeness(live, item)):
                continue
            scores = [likeness(live, each) for each in candidates if each is not item]
            scores += [likeness(each, item) for each in rivals if each is not live]
            if max(scores, default=0) >= best:
                continue
        pairs[live], names[live.name.path] = item, item.name.path
        rivals.remove(live)
        candidates.remove(item)


def read_other_inputs(now: Layout | None, before: Layout | None) -> bool:
    """Returns whether two layers read nothing but named inputs, and have none in common."""
    if not (now and before) or not set(now.sources).isdisjoint(before.sources):
        return False
    return all(name and "/" not in name for name in (*now.sources, *before.sources))


def _role(name: Name) -> str:
    """Returns a name without what tells an unnamed layer from others of its class."""
    inputs = [re.escape(each[len("input ") :]) for each in name.given if each.startswith("input ")]
    return re.sub(rf"\(({'|'.join(inputs)})\)", "", name.stem)
