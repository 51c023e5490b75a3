"""Starting a model that has changed from the checkpoint of an earlier one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from absl import logging

from psclient.checkpoints.directory import open_checkpoint
from psclient.checkpoints.dynamic_tables import overflow, partial_tables, table_with
from psclient.checkpoints.loading import build_optimizers, load, misfit
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching, is_resized
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.notes import load_notes
from psclient.checkpoints.rearranging import Rearrangement
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import choose_route
from psclient.kinds import Trackable
from psclient.membership.membership import Membership
from psclient.tfcompat.keras import preprocessing
from psclient.tfcompat.keras.preprocessing import BINS, Encoding
from psclient.tfcompat.keras.schedules import schedule_start, step_count
from psclient.tfcompat.keras.state import is_average
from psclient.variables.registry import variable_registry

_KEEPS_RATE = "the optimizer keeps the rate that it was given"
_KEEPS_POSITION = "a position in the data is not carried over"


@dataclass(frozen=True)
class WarmStartReport:
    """What `Client.warm_start` did. It prints as a list.

    Attributes:
        path: The checkpoint that was read.
        loaded: The name of each variable that got a saved value, and a remark if that was not
            loaded just as it was saved.
        skipped: The name of each saved thing that was not loaded, and why.
        not_found: The variables that the checkpoint has nothing for. They are as initialised.
    """

    path: str
    loaded: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    not_found: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"Warm start from {self.path}"]
        sections = self.loaded, self.skipped, dict.fromkeys(self.not_found, "")
        for title, remarks in zip(("Loaded", "Skipped", "Not found"), sections, strict=True):
            lines.append(f"{title}: {len(remarks)}")
            lines += [f"  {name}{remark and ': '}{remark}" for name, remark in remarks.items()]
        return "\n".join(lines)


def warm_start(
    path: str,
    trackables: dict[str, Trackable],
    membership: Membership,
    drop_traces: Callable[[list[Any]], object],
    *,
    continue_schedules: bool,
) -> WarmStartReport:
    """Loads what matches from a checkpoint, or a directory's newest. No closure may be running."""
    root, strategy = tf.train.Checkpoint(**trackables), membership.strategy
    route = functools.cache(lambda full: choose_route(membership, f"{full}.index"))
    saved = open_checkpoint(path, lambda each: each.verify(route(each.full_path)))
    matching = _match(root, saved)
    if build_optimizers(matching, any):
        matching = _match(root, saved)
    taken = _encodings_to_take(matching)
    encodings = {
        live.name.path: found
        for live in matching.live
        if (found := taken.get(live) or preprocessing.encoding_of(live.thing))
    }
    rearranged = Rearrangement(matching, encodings)

    report = WarmStartReport(saved.path)
    chosen = _choose(matching, rearranged, report)
    report.loaded.update({live.name.path: "" for live in taken})
    _report_unmatched(matching, report)
    _check_any_weight_matches([*chosen, *taken], report)
    options = saved.route.applied_to(tf.train.CheckpointOptions())
    averages = [live for live in matching.live if live.slot_of and is_average(live.slot_of[1].name)]
    _start_averages(
        live for live in averages if report.loaded.get(live.name.path) or live in rearranged.moves
    )
    load(matching, chosen, rearranged.moves, options)
    _start_averages(live for live in averages if live not in chosen)
    starts = _schedule_starts(matching, chosen, continue_schedules)
    if stale := load_notes(matching.live, chosen, taken, starts, strategy):
        drop_traces(stale)
    _log(report)
    return report


def _encodings_to_take(matching: Matching) -> dict[LiveItem, Encoding]:
    """Returns the saved encodings that replace today's.

    Those are for a layer that has not been adapted, and for adapted bins of the same number, whose
    rows are right only for the boundaries that they were trained with.
    """
    taken = {}
    for live, note in matching.notes.items():
        if note.encoding and (now := preprocessing.encoding_of(live.thing)):
            before = matching.saved.encoding_of(note.name.path)
            same_bins = now.kind == BINS and now.size == before.size
            if before.values is not None and not now.changed_settings(before):
                if now.values is None or (same_bins and preprocessing.is_adapted(live.thing)):
                    taken[live] = before
    return taken


def _choose(
    matching: Matching, rearranged: Rearrangement, report: WarmStartReport
) -> dict[LiveItem, SavedItem]:
    """Returns the pairs to load, and reports each pair as loaded or skipped."""
    saved, chosen = matching.saved, {}
    for live, item in sorted(matching.pairs.items(), key=lambda pair: pair[0].name.path):
        if live.incidental:
            continue
        move, skipped, remark = rearranged.moves.get(live), None, ""
        if live.in_optimizer and live.name.path.endswith("learning_rate"):
            skipped = _KEEPS_RATE
        elif isinstance(live.thing, tf.train.experimental.PythonState):
            skipped = _KEEPS_POSITION
        elif live in rearranged.unfit:
            skipped = rearranged.unfit[live]
        elif not move and item.key and is_resized(live, item, saved):
            before, now = saved.shape_of(item.key)[0], live.thing.shape[0]
            grown = f"{before:,} rows of {now:,}; the others are as initialised"
            remark = grown if now > before else f"the first {now:,} of {before:,} saved rows"
        elif problem := misfit(live, item, saved, move):
            skipped = f"it was saved {problem}"
        elif problem := overflow(live, item, saved):
            remark = f"the ids that were used last, since it was saved {problem}"
        if skipped:
            report.skipped[live.name.path] = skipped
        else:
            chosen[live], report.loaded[live.name.path] = item, move.remark if move else remark
    partial = partial_tables(chosen)
    for live in [each for each in chosen if table_with(each) in partial]:
        del chosen[live], report.loaded[live.name.path]
        report.skipped[live.name.path] = "the rest of its DynamicEmbedding is not loaded"
    return chosen


def _schedule_starts(
    matching: Matching, chosen: dict[LiveItem, SavedItem], continue_schedules: bool
) -> dict[LiveItem, int]:
    """Returns where the schedule begins for each optimizer that has taken a saved step count."""
    starts = {}
    for live in matching.live:
        if schedule_start(live.thing) is not None:
            if any(each.name.is_inside(live.name) for each in chosen):
                before = note.schedule_start if (note := matching.notes.get(live)) else 0
                starts[live] = before if continue_schedules else step_count(live.thing)
    return starts


def _start_averages(averages: Iterable[LiveItem]) -> None:
    """Sets moving averages to their variables. Keras 3 does so only at the very first step."""
    for live in averages:
        assert live.slot_of
        entries = [variable_registry().entry_of(each.thing) for each in (live, live.slot_of[0])]
        for average, part in zip(*(entry.parts for entry in entries), strict=True):
            average.write(part.read())


def _log(report: WarmStartReport) -> None:
    """Logs each thing that was not loaded just as it was saved, unless none of its kind ever is."""
    lines = [f"{name} was loaded: {remark}" for name, remark in report.loaded.items() if remark]
    lines += [f"{name} is new" for name in report.not_found]
    for name, why in report.skipped.items():
        if why not in (_KEEPS_RATE, _KEEPS_POSITION):
            lines.append(f"{name} was skipped: {why}")
    if lines:
        logging.warning("In the warm start from %s:\n  %s", report.path, "\n  ".join(lines))


def _match(root: tf.train.Checkpoint, saved: SavedCheckpoint) -> Matching:
    matching = Matching(root, saved)
    if saved.rules.places_count and _has_same_layout(matching):
        matching.pair_by_place(slots=False)
    matching.pair_by_shape()
    matching.pair_slots()
    return matching


def _has_same_layout(matching: Matching) -> bool:
    """Returns whether every weight is where a saved one was, so that its place can be trusted."""
    placed = set(matching.at_place.values())
    weights = [live for live in matching.live if live.is_weight]
    names_agree = all(map(matching.is_in_place, matching.pairs))
    return matching.same_layers and names_agree and placed.issuperset(weights)


def _report_unmatched(matching: Matching, report: WarmStartReport) -> None:
    missing = [live for live in matching.unmatched_live() if not live.incidental]
    report.not_found.extend(sorted(live.name.path for live in missing))
    weights = [live for live in missing if live.is_weight]
    for item in matching.unmatched_saved():
        if not item.incidental and item.name.path != "save_counter":
            report.skipped[item.name.path] = "nothing here matches it"
            if item.key and not item.slot_of:
                _check_not_in_doubt(item, weights, matching)


def _check_not_in_doubt(item: SavedItem, weights: list[LiveItem], matching: Matching) -> None:
    """Raises if a saved weight that has no match may well be one of `weights`."""
    saved = matching.saved
    is_nameless = saved.rules.is_nameless(item)
    for live in weights:
        if is_nameless or (
            live.name.stem == item.name.stem and not matching.are_distinct(live, item)
        ):
            if not misfit(live, item, saved) or is_resized(live, item, saved):
                raise ValueError(
                    f"Nothing was loaded from {saved.path}, since no name tells whether its "
                    f"{item.name.path} is {live.name.path}. Give each such layer a name. To keep "
                    "its weights, first restore the checkpoint into the model that saved it, with "
                    "those names, and save it again."
                )


def _check_any_weight_matches(chosen: list[LiveItem], report: WarmStartReport) -> None:
    """Raises if only an optimizer's step count matches, as it does between any two models."""
    if all(live.in_optimizer and not live.slot_of for live in chosen):
        report.loaded.clear()
        raise ValueError(
            "Nothing matches, so nothing was loaded. Build the model first, and pass it under the "
            f"keyword that it was saved under.\n{report}"
        )
