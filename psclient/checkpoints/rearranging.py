"""Working out where each saved row and column of a weight belongs now. See `layouts`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from psclient.checkpoints.features import Features, pair_features
from psclient.checkpoints.layouts import REMAINDER, Layout
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.readers import Readers, Sizes
from psclient.tfcompat.keras import preprocessing
from psclient.tfcompat.keras.preprocessing import BINS, HASHING, VOCABULARY, Encoding
from psclient.tfcompat.keras.state import built_in_kinds, is_average

_HOW_TO_TELL = (
    "its ids have changed, and neither a graph nor the sizes and names tell which weights read "
    "them. Put it in one keras.Sequential with its table, or give the two a word in common, as "
    '"user_lookup" and "user_table" have. If you do not adapt it, it gets the saved vocabulary'
)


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


class _Reordered(Exception):
    """Features have changed places within an operation that cannot be followed."""


class Rearrangement:
    """The moves that carry saved weights over to a model whose features or ids have changed.

    Args:
        encodings: What each encoder of the model will be after the load, by its name. With `None`
            they will be the saved ones, and only a new order of the same features counts.

    Attributes:
        moves: The move of each weight, and of each slot, that cannot be loaded as it lies.
        unfit: Why each of some others cannot be loaded at all.

    Raises:
        ValueError: Ids have changed, and their rows cannot follow them.
    """

    def __init__(self, matching: Matching, encodings: Mapping[str, Encoding] | None) -> None:
        self.moves: dict[LiveItem, Move] = {}
        self.unfit: dict[LiveItem, str] = {}
        self._matching, self._saved, self._encodings = matching, matching.saved, encodings
        self._layouts = matching.layouts
        self._saved_names = {
            live.name.path: item.name.path for live, item in matching.pairs.items()
        }
        self._noted_as = {live.name.path: note.name.path for live, note in matching.notes.items()}
        self._saved_ids: dict[tuple[str, str], np.ndarray | None] = {}
        if encodings is not None and not self._saved.describes_layers:
            self._check_without_encodings()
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
        before = item.layout or Layout()
        encoders = [name for name in layout.encoders if name != REMAINDER]
        if self._has_other_rows(live) and REMAINDER in layout.encoders:
            raise self._refusal(live, "its ids are taken modulo a number of rows that has changed")
        earlier = [name for name in before.encoders if name != REMAINDER]
        pairs = [(name, was) for name in encoders if (was := self._noted_as.get(name)) in earlier]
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

    def _check_without_encodings(self) -> None:
        """Raises if ids may have changed since a checkpoint that has no encodings to show how."""
        encoders = [e for e in self._matching.live if preprocessing.encoder_in(e.thing) is e.thing]
        weights = [live for live in self._matching.pairs if live.is_weight]
        read = {live: _encoders_of(self._layouts.of.get(live, Layout())) for live in weights}
        # Other bins are a certain fault, so they are named before what has only perhaps changed.
        for encoder in sorted(encoders, key=lambda each: preprocessing.is_adapted(each.thing)):
            name, layer = encoder.name.path, encoder.thing
            readers = [live for live in weights if name in read[live]]
            is_loose = name not in self._layouts.followed
            if preprocessing.kind_of(layer) == HASHING:
                readers += [w for w in weights if is_loose and layer.num_bins in w.thing.shape[:1]]
                for table in filter(self._has_other_rows, readers):
                    raise self._refusal(table, f"its rows, and so the bins of {name}, have changed")
            elif preprocessing.is_adapted(layer) and (readers or (is_loose and weights)):
                raise self._refusal(
                    readers[0] if readers else encoder,
                    f"{name} is adapted, and an earlier release saved this checkpoint without its "
                    "values. Restore it into the model that saved it, and save it again",
                )

    def _has_other_rows(self, live: LiveItem) -> bool:
        item = self._matching.pairs[live]
        if not (item.key and live.may_grow) or item.table:
            return False
        return self._saved.shape_of(item.key)[:1] != tuple(live.thing.shape[:1])

    def _follow_ids_outside_graphs(self, encodings: Mapping[str, Encoding]) -> None:
        """Moves the weights that stand for an encoder's ids although no graph shows it."""
        tables = {
            live: Sizes(self._saved.shape_of(item.key)[0], live.thing.shape[0])
            for live, item in self._matching.pairs.items()
            if item.key and _is_table(live) and self._saved.shape_of(item.key)
            if not (item.table and item.key != item.table.rows)
            if not self._layouts.of.get(live, Layout()).encoders
        }
        earlier = self._earlier_encoders(encodings, tables)
        sizes = {
            live: Sizes(self._saved.encoding_of(before).size, encodings[live.name.path].size)
            for live, before in earlier.items()
        }
        unseen = {live: rows for live, rows in tables.items() if live not in self._layouts.of}
        followed = [live for live in earlier if live.name.path in self._layouts.followed]
        loose = {live: ids for live, ids in sizes.items() if live not in followed}
        readers = Readers(loose, tables)
        for encoder in loose:
            self._follow_loose(encoder, earlier[encoder], sizes[encoder], readers)
        readers = Readers(sizes, unseen)  # a subclass may also call an encoder that is in a graph
        for encoder in followed:
            for table in set(readers.of[encoder]).intersection(readers.sized_by(encoder)):
                ids = self._ids_before(encoder.name.path, earlier[encoder], table)
                if ids is not None:
                    self._move_table(table, ids)
            self._follow_labels(encoder, earlier[encoder], sizes[encoder])

    def _earlier_encoders(
        self, encodings: Mapping[str, Encoding], tables: Mapping[LiveItem, Sizes]
    ) -> dict[LiveItem, str]:
        """Returns each encoder's saved name. One that has been renamed is known by its table."""
        notes = self._matching.notes
        encoders = [live for live in self._matching.live if preprocessing.encoder_in(live.thing)]
        encoders = [live for live in encoders if live.name.path in encodings]
        found = {e: notes[e].name.path for e in encoders if e in notes and notes[e].encoding}
        gone = [n.name.path for n in set(self._saved.notes) - {*notes.values()} if n.encoding]
        for live in set(encoders).difference(found):
            now = encodings[live.name.path]
            sizes = {name: Sizes(self._saved.encoding_of(name).size, now.size) for name in gone}
            fitting = [n for n in gone if any(t.are_sized_by(sizes[n]) for t in tables.values())]
            if len(fitting) == 1 and live.name.path not in self._layouts.followed:
                found[live] = fitting[0]
        return found

    def _follow_loose(self, encoder: LiveItem, before: str, sizes: Sizes, readers: Readers) -> None:
        """Moves what reads an encoder that a subclass or a dataset calls, or else raises."""
        gives_ids, found = encoder.thing.output_mode == "int", readers.of[encoder]
        in_doubt = readers.in_doubt(encoder)
        fresh = [live for live in self._matching.unmatched_live() if _is_table(live)]
        is_renamed = any(Sizes(sizes.before, t.thing.shape[0]).are_sized_by(sizes) for t in fresh)
        has_weights = any(live.is_weight for live in self._matching.pairs)
        is_left = not set(readers.sized_by(encoder)).isdisjoint([*found, *in_doubt])
        if not has_weights or (gives_ids and is_renamed and not is_left):
            return
        if (ids := self._ids_before(encoder.name.path, before, encoder)) is None:
            return
        is_label = self._follow_labels(encoder, before, sizes)
        is_one_hot = any(
            "CategoryEncoding" in built_in_kinds(live.thing) and live.thing.num_tokens == sizes.now
            for live in self._matching.live
        )
        is_known = _only_appends(ids, sizes.before) or ((found or is_label) and not in_doubt)
        if is_one_hot or not (gives_ids and is_known):
            raise self._refusal(encoder, _HOW_TO_TELL)
        for table in found:
            self._move_table(table, ids)

    def _follow_labels(self, encoder: LiveItem, before: str, sizes: Sizes) -> bool:
        """Moves the outputs of `Dense` layers that have one for each token. Returns if it has."""
        if preprocessing.kind_of(encoder.thing) != VOCABULARY:
            return False
        found = [
            live
            for live, item in self._matching.pairs.items()
            if item.key and live.is_model_state and "Dense" in built_in_kinds(live.layer)
            if (self._saved.shape_of(item.key)[-1:], live.layer.units)
            == ((sizes.before,), sizes.now)
            if id(live.layer) in self._layouts.heads
            or (sizes.before != sizes.now and live not in self._layouts.of)
        ]
        if not found or (ids := self._ids_before(encoder.name.path, before, encoder)) is None:
            return False
        if sizes.before == sizes.now:
            raise self._refusal(
                found[0],
                f"it has as many outputs as {encoder.name.path} has ids, and those have changed. "
                "If you do not adapt that layer, it gets the saved vocabulary",
            )
        for live in found:
            move = self.moves.get(live) or Move(np.arange(live.thing.shape[0]))
            move = Move(ids) if len(live.thing.shape) == 1 else move._replace(columns=ids)
            self.moves[live] = move._replace(remark=f"an output for each id of {encoder.name.path}")
        return True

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
        try:
            rows, new = self._positions(live, now.rows, before.rows)
            columns, _ = self._positions(live, now.columns, before.columns)
            is_unfit = self._positions(live, now.reads, before.reads)[0] is not None
        except _Reordered:
            is_unfit = True
        if is_unfit:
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
        renamed = [each.renamed(self._saved_names) for each in now]
        pairs = pair_features(renamed, before)
        if any(renamed[ours].order != before[theirs].order for ours, theirs in pairs.items()):
            raise _Reordered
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
                zeros = self.moves[owner].zeros and is_average(live.slot_of[1].name)
                self.moves[live] = self.moves[owner]._replace(zeros=zeros, remark="")
            elif owner in self.moves and tuple(live.thing.shape) == tuple(owner.thing.shape[:1]):
                self.moves[live] = Move(self.moves[owner].rows)  # it has a number for each row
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


def _encoders_of(layout: Layout) -> set[str]:
    """Returns the encoders whose ids reach a weight, as numbers or as columns."""
    return {*layout.encoders, *(feature.encoder for feature in (*layout.rows, *layout.reads))}


def _is_table(live: LiveItem) -> bool:
    """Returns whether a variable may have a row, or a number, for each id."""
    is_candidate = live.is_variable and live.is_model_state and live.may_grow
    return is_candidate and len(live.thing.shape) in (1, 2)


def _only_appends(ids: np.ndarray, saved_size: int) -> bool:
    """Returns whether each earlier id is the same, so that a table needs only its first rows."""
    return np.array_equal(ids[:saved_size], np.arange(min(len(ids), saved_size)))
