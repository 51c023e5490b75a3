"""Working out where each saved row and column of a weight belongs now. See `layouts`."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from psclient.checkpoints.dynamic_tables import table_with
from psclient.checkpoints.layouts import REMAINDER, Feature, Features, Layout, layouts_of
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem, Name
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.tfcompat.keras import preprocessing
from psclient.tfcompat.keras.preprocessing import BINS, HASHING, VOCABULARY, Encoding

_MOST_SPARE_ROWS = 2  # that a table which is sized by its vocabulary has beyond it


class Move(NamedTuple):
    """Where a weight's rows and columns are in the saved one. A new one has -1.

    Attributes:
        rows: The saved row of each row. For a dynamic table, it is the saved id of each id.
        columns: The same for the last axis, or `None` if that has not changed.
        zeros: Whether what is new is set to zero. If not, it stays as it is.
        remark: What has moved, for a report.
    """

    rows: np.ndarray
    columns: np.ndarray | None = None
    zeros: bool = False
    remark: str = ""


class Rearrangement:
    """The moves that carry saved weights over to a model whose features or ids have changed.

    Args:
        encodings: What each encoder of the model will be after the load, by its name. With `None`
            they will be the saved ones, and only a new order of the same features counts.

    Attributes:
        moves: The move of each weight, and of each slot, that cannot be loaded as it lies.
        unfit: Why each of some others cannot be loaded at all.
        unsure: The tables that are loaded by number, since the checkpoint lacks their vocabulary.

    Raises:
        ValueError: Ids have changed, and their rows cannot follow them.
    """

    def __init__(
        self, matching: Matching, saved: SavedCheckpoint, encodings: Mapping[str, Encoding] | None
    ) -> None:
        self.moves: dict[LiveItem, Move] = {}
        self.unfit: dict[LiveItem, str] = {}
        self.unsure: list[LiveItem] = []
        self._matching, self._saved, self._encodings = matching, saved, encodings
        self._layouts = layouts_of(matching.live)
        self._saved_names = {
            live.name.path: item.name.path for live, item in matching.pairs.items()
        }
        self._saved_ids: dict[tuple[str, str], np.ndarray | None] = {}
        for live, layout in self._layouts.of.items():
            if (item := matching.pairs.get(live)) and item.key:
                if encodings is not None and layout.encoders:
                    self._follow_ids(live, item, layout)
                self._follow_features(live, layout, item.layout or Layout())
        if encodings is not None:
            self._follow_ids_outside_graphs(encodings)
        self._follow_with_slots()

    def _follow_ids(self, live: LiveItem, item: SavedItem, layout: Layout) -> None:
        """Moves the rows of a table whose ids the graph shows to come from encoders."""
        assert self._encodings is not None and item.key
        before = item.layout or Layout()
        rows = self._saved.shape_of(item.key)[0], live.thing.shape[0]
        resized = live.may_grow and not item.table and rows[0] != rows[1]
        encoders = [name for name in layout.encoders if name != REMAINDER]
        if resized and REMAINDER in layout.encoders:
            raise self._refusal(live, "its ids are taken modulo a number of rows that has changed")
        if not self._saved.describes_layers:
            return self._check_without_encodings(live, encoders, resized)
        earlier = [name for name in before.encoders if name != REMAINDER]
        by_name = {live.name.path: note.name.path for live, note in self._matching.notes.items()}
        pairs = [(name, by_name[name]) for name in encoders if by_name.get(name) in earlier]
        if len(encoders) == len(earlier) == 1:
            pairs = [(encoders[0], earlier[0])]
        found = [self._ids_before(name, saved_name, live) for name, saved_name in pairs]
        if (first := next((ids for ids in found if ids is not None), None)) is None:
            return
        agree = all(ids is not None and np.array_equal(ids, first) for ids in found)
        if not (agree and layout.by_id and before.by_id):
            raise self._refusal(
                live,
                f"the ids of {' and '.join(encoders)} have changed, and do not go straight to a "
                "table of their own. Keep the earlier vocabulary",
            )
        self._move_table(live, first)

    def _check_without_encodings(self, live: LiveItem, encoders: list[str], resized: bool) -> None:
        """Checks what can be told of a table from a checkpoint that has no encodings."""
        layers = {each.name.path: each.thing for each in self._matching.live}
        for name in encoders:
            adapted = preprocessing.is_adapted(layers[name])
            if resized and preprocessing.kind_of(layers[name]) == HASHING:
                raise self._refusal(live, f"its rows, and so the bins of {name}, have changed")
            if resized and adapted:
                raise self._refusal(
                    live,
                    f"{name} has been adapted anew, and an earlier release saved this checkpoint "
                    "without it. Restore it into the model that saved it, and save it again",
                )
            if adapted:
                self.unsure.append(live)

    def _follow_ids_outside_graphs(self, encodings: Mapping[str, Encoding]) -> None:
        """Moves the tables of encoders that a subclass or a dataset calls. Sizes and names tell."""
        loose = {
            live: note.name.path
            for live, note in self._matching.notes.items()
            if note.encoding and preprocessing.encoder_in(live.thing)
            if live.name.path not in self._layouts.followed
        }
        sizes = {
            live: (self._saved.encoding_of(before).size, encodings[live.name.path].size)
            for live, before in loose.items()
        }
        tables = {
            live: (self._saved.shape_of(item.key)[0], live.thing.shape[0])
            for live, item in self._matching.pairs.items()
            if item.key and live.is_model_state and live.may_grow and len(live.thing.shape) == 2
            if not (item.table and item.key != item.table.rows)
            if not self._layouts.of.get(live, Layout()).encoders
        }
        for encoder, before in loose.items():
            ids = self._ids_before(encoder.name.path, before, encoder)
            gives_ids = encoder.thing.output_mode == "int"
            if ids is None or (gives_ids and not tables):
                continue
            found = _tables_fed_by(encoder, sizes, tables) if gives_ids else []
            if not found and not (gives_ids and _only_appends(ids, sizes[encoder][0])):
                raise self._refusal(
                    encoder,
                    "its ids have changed, and neither a graph nor the sizes and names tell which "
                    "weights read them. Put it in one keras.Sequential with its table, or give the "
                    'two a word in common, as "user_lookup" and "user_table" have',
                )
            for table in found:
                self._move_table(table, ids)

    def _ids_before(self, encoder: str, earlier: str, user: LiveItem) -> np.ndarray | None:
        """Returns the saved id of each of an encoder's ids, or `None` if none has changed."""
        if self._encodings is None:
            return None
        if (encoder, earlier) not in self._saved_ids:
            now, before = self._encodings[encoder], self._saved.encoding_of(earlier)
            if HASHING in (now.kind, before.kind) or now.kind != before.kind:
                if change := now.changed_settings(before):
                    raise self._refusal(
                        user, f"each id would get the row of another, since in {encoder} {change}"
                    )
            self._saved_ids[encoder, earlier] = _saved_ids(now, before)
        return self._saved_ids[encoder, earlier]

    def _move_table(self, table: LiveItem, ids: np.ndarray) -> None:
        item, rows = self._matching.pairs[table], ids
        if not item.table:
            assert item.key
            rows = _fitted(ids, table.thing.shape[0], self._saved.shape_of(item.key)[0])
        kept = int((rows >= 0).sum())
        remark = f"{kept:,} of {len(ids):,} ids keep their rows; the others are as initialised"
        self.moves[table] = Move(rows, remark=remark)

    def _follow_features(self, live: LiveItem, now: Layout, before: Layout) -> None:
        rows, new = self._positions(live, now.rows, before.rows)
        columns, _ = self._positions(live, now.columns, before.columns)
        if self._positions(live, now.reads, before.reads)[0] is not None:
            self.unfit[live] = "the features that its layer reads have changed"
        elif rows is not None or columns is not None:
            zeros = len(live.thing.shape) == 2
            others = f"; {'zeros' if zeros else 'as initialised'} for {', '.join(new)}"
            rows = np.arange(live.thing.shape[0]) if rows is None else rows
            self.moves[live] = Move(rows, columns, zeros, f"by feature{others if new else ''}")

    def _positions(
        self, live: LiveItem, now: Features, before: Features
    ) -> tuple[np.ndarray | None, list[str]]:
        """Returns where each of some columns was, unless none has moved, and the new features."""
        renamed = [
            each._replace(
                weights=(*sorted(self._saved_names.get(w, f"+{w}") for w in each.weights),)
            )
            for each in now
        ]
        pairs = _pair_features(renamed, before)
        if not pairs or (self._encodings is None and not len(pairs) == len(now) == len(before)):
            return None, []
        starts = [*itertools.accumulate((feature.width for feature in before), initial=0)]
        pieces = []
        for number, feature in enumerate(now):
            if (at := pairs.get(number)) is None:
                pieces.append(np.full(feature.width, -1))
                continue
            ids = (
                self._ids_before(feature.encoder, before[at].encoder, live)
                if feature.encoder
                else None
            )
            own = _fitted(
                np.arange(feature.width) if ids is None else ids, feature.width, before[at].width
            )
            pieces.append(np.where(own < 0, -1, own + starts[at]))
        positions = np.concatenate(pieces)
        new = [*dict.fromkeys(str(each) for n, each in enumerate(now) if n not in pairs)]
        return (None if np.array_equal(positions, np.arange(starts[-1])) else positions), new

    def _follow_with_slots(self) -> None:
        for live, item in self._matching.pairs.items():
            if not live.slot_of or item.table or not live.thing.shape:
                continue
            owner = live.slot_of[0]
            if owner in self.unfit:
                self.unfit[live] = self.unfit[owner]
            elif owner in self.moves and live.thing.shape == owner.thing.shape:
                self.moves[live] = self.moves[owner]._replace(zeros=False, remark="")
            elif owner in self.moves:
                self.unfit[live] = "its variable has been rearranged, and has another shape"

    def _refusal(self, live: LiveItem, why: str) -> ValueError:
        return ValueError(
            f"Nothing was loaded from {self._saved.path}. {live.name.path} cannot be carried over: "
            f"{why}. To start a table afresh, give it another name."
        )


def _saved_ids(now: Encoding, before: Encoding) -> np.ndarray | None:
    """Returns the id in `before` of each id of `now`, or -1, or `None` if they are all the same."""
    if now.values is None or before.values is None:
        return None
    if now.kind == BINS:
        if now.has_values_of(before):
            return None
        edges = np.concatenate([now.values[:1] - 1e-6, now.values, now.values[-1:]])
        middles = (edges[:-1] + edges[1:]) / 2 if len(now.values) else np.zeros(1)
        return np.searchsorted(before.values, middles, "right")
    assert now.kind == VOCABULARY
    if np.array_equal(now.values, before.values) and not now.changed_settings(before):
        return None
    ids = np.full(now.size, -1)
    earlier = dict(zip(before.values.tolist(), itertools.count(before.first_id), strict=False))
    ids[now.first_id :] = [earlier.get(token, -1) for token in now.values.tolist()]
    if now.has_mask and before.has_mask:
        ids[0] = 0
    unknown = ("num_oov_indices", "oov_method", "salt")
    if all(
        before.settings.get(name, now.settings.get(name)) == now.settings.get(name)
        for name in unknown
    ):
        ids[now.has_mask : now.first_id] = np.arange(before.has_mask, before.first_id)
    return ids


def _fitted(positions: np.ndarray, size: int, saved_size: int) -> np.ndarray:
    """Returns exactly `size` positions, each of which is -1 or is less than `saved_size`."""
    fitted = np.full(size, -1)
    fitted[: len(positions)] = np.where(positions < saved_size, positions, -1)[:size]
    return fitted


def _only_appends(ids: np.ndarray, saved_size: int) -> bool:
    """Returns whether each earlier id is the same, so that a table needs only its first rows."""
    return np.array_equal(ids[:saved_size], np.arange(min(len(ids), saved_size)))


def _pair_features(now: list[Feature], before: Features) -> dict[int, int]:
    """Returns the number in `before` of each feature in `now` that was there, by its own number."""

    def key(feature: Feature) -> Feature:  # a vocabulary may have another size and another name
        return feature._replace(width=0, encoder="*") if feature.encoder else feature

    ours: dict[Feature, list[int]] = collections.defaultdict(list)
    theirs: dict[Feature, list[int]] = collections.defaultdict(list)
    for groups, features in (ours, now), (theirs, before):
        for number, feature in enumerate(features):
            groups[key(feature)].append(number)
    same = [each for each in ours if len(ours[each]) == len(theirs.get(each, ()))]
    pairs = {a: b for each in same for a, b in zip(ours.pop(each), theirs.pop(each), strict=True)}
    uses = collections.Counter(feature.weights for feature in (*ours, *theirs, *same))

    def is_related(a: Feature, b: Feature) -> bool:
        """Whether one is the other with more sources, as the sum of all tables is."""
        if (a.operation, a.width, a.encoder) != (b.operation, b.width, b.encoder):
            return False
        if not (a.weights or b.weights):
            return a.inputs != b.inputs and _nested(a.inputs, b.inputs)
        is_sole_use = a.weights == b.weights and uses[a.weights] == 2
        return _nested(a.weights, b.weights) and (is_sole_use or _overlap(a.inputs, b.inputs))

    related = [(a, b) for a in ours for b in theirs if is_related(a, b)]
    counts = [collections.Counter(side) for side in zip(*related, strict=True)]
    for a, b in related:
        if counts[0][a] == counts[1][b] == 1 and len(ours[a]) == len(theirs[b]):
            pairs.update(zip(ours[a], theirs[b], strict=True))
    return pairs


def _nested(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    return bool(a and b) and (set(a) <= set(b) or set(b) <= set(a))


def _overlap(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    return not set(a).isdisjoint(b)


def _tables_fed_by(
    encoder: LiveItem,
    sizes: Mapping[LiveItem, tuple[int, int]],
    tables: Mapping[LiveItem, tuple[int, int]],
) -> list[LiveItem]:
    """Returns the tables that read an encoder's ids, or none if that is in doubt.

    Args:
        sizes: The saved and the present number of ids of each encoder that no graph accounts for.
        tables: The same for the rows of each table that may read such an encoder.
    """
    before, now = sizes[encoder]
    spare = {live: (rows[0] - before, rows[1] - now) for live, rows in tables.items()}
    sized = [live for live, (a, b) in spare.items() if a == b and 0 <= a <= _MOST_SPARE_ROWS]
    rivals = [each for each in sizes if each is not encoder]
    if sized:
        rivals = [each for each in rivals if sizes[each] == sizes[encoder]]
        if not rivals and (before != now or len(sized) == 1):
            return sized
    roomy = sized or [live for live in tables if table_with(live) or min(spare[live]) >= 0]
    scores = {live: _kinship(encoder.name, live.name) for live in roomy}
    depth, words = best = max(scores.values(), default=(0, 0))
    found = [live for live in roomy if scores[live] == best]
    contested = any(_kinship(each.name, live.name) >= best for each in rivals for live in found)
    return found if not contested and (words or (depth > 1 and len(found) == 1)) else []


def _kinship(first: Name, second: Name) -> tuple[int, int]:
    """Returns how many steps from the root two names share, and how many words beyond those."""
    steps = [name.path.split("/") for name in (first, second)]
    depth = sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(*steps, strict=False)))
    words = [set(re.findall(r"\[.*?\]|[^\W_]+", "/".join(each[depth:]).lower())) for each in steps]
    return depth, len(words[0] & words[1])
