"""Starting a model that has changed from the checkpoint of an earlier one."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from psclient import paths
from psclient.checkpoints.directory import CheckpointDirectory, check_readable_name
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching, has_grown
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.restoring import build_optimizers, load, misfit
from psclient.checkpoints.saved import DamagedCheckpoint, SavedCheckpoint
from psclient.checkpoints.transfers import choose_io_device, reading_devices
from psclient.membership.membership import Membership


@dataclass(frozen=True)
class WarmStartReport:
    """What `Client.warm_start` did. It prints as a list.

    Attributes:
        path: The checkpoint that was read.
        loaded: The name of each variable that got a saved value, and a remark if it has grown.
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
    path: str | os.PathLike[str], trackables: dict[str, Any], membership: Membership
) -> WarmStartReport:
    """Loads what matches from a checkpoint, or a directory's newest. No closure may be running."""
    root = tf.train.Checkpoint(**trackables)
    saved, io_device = _open(paths.absolute(path), membership)
    matching = _match(root, saved)
    if build_optimizers(matching, saved, membership.strategy, any):
        matching = _match(root, saved)

    report, chosen = WarmStartReport(saved.path), {}
    for live, item in sorted(matching.pairs.items(), key=lambda pair: pair[0].name.path):
        if live.incidental:
            continue
        if live.in_optimizer and live.name.path.endswith("learning_rate"):
            report.skipped[live.name.path] = "the optimizer keeps the rate that it was given"
        elif isinstance(live.thing, tf.train.experimental.PythonState):
            report.skipped[live.name.path] = "a position in the data is not carried over"
        elif item.key and has_grown(live, item, saved):
            rows = f"{saved.shape_of(item.key)[0]:,} rows of {live.thing.shape[0]:,}"
            chosen[live], report.loaded[live.name.path] = (
                item,
                f"{rows}; the others are as initialised",
            )
        elif problem := misfit(live, item, saved):
            report.skipped[live.name.path] = f"it was saved {problem}"
        else:
            chosen[live], report.loaded[live.name.path] = item, ""
    _report_unmatched(matching, saved, report)
    _check_any_weight_matches(chosen, report)
    load(root, saved, chosen, tf.train.CheckpointOptions(experimental_io_device=io_device))
    return report


def _open(path: str, membership: Membership) -> tuple[SavedCheckpoint, str | None]:
    """Returns the checkpoint that `path` stands for, and the device to read it on, if any."""
    check_readable_name(path)
    io_device: str | None = None

    def devices(checkpoint: str) -> list[str]:
        nonlocal io_device
        io_device = choose_io_device(membership, f"{checkpoint}.index")
        return reading_devices(membership, io_device)

    if tf.io.gfile.isdir(path):
        if saved := CheckpointDirectory(path).open_newest(devices):
            return saved, io_device
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    path = path.removesuffix(".index")
    if not tf.io.gfile.exists(f"{path}.index"):
        raise FileNotFoundError(f"{path} is neither a directory nor a checkpoint, such as ckpt-3.")
    try:
        saved = SavedCheckpoint(path)
        saved.verify(devices(path))
    except DamagedCheckpoint as damage:
        raise tf.errors.DataLossError(None, None, f"Nothing was loaded: {damage}.") from None
    return saved, io_device


def _match(root: tf.train.Checkpoint, saved: SavedCheckpoint) -> Matching:
    matching = Matching(root, saved)
    if not saved.has_names and _has_same_layout(matching):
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


def _report_unmatched(matching: Matching, saved: SavedCheckpoint, report: WarmStartReport) -> None:
    missing = [live for live in matching.unmatched_live() if not live.incidental]
    report.not_found.extend(sorted(live.name.path for live in missing))
    stems, unsure = {live.name.stem for live in missing if live.is_weight}, None
    for item in matching.unmatched_saved():
        if item.incidental or item.name.path == "save_counter":
            continue
        why = "nothing here matches it"
        if item.name.stem in stems:
            why = unsure = "its layer cannot be told from others of its kind, so give each a name"
        elif stems and item.key and not (saved.has_names or item.own_name or item.slot_of):
            why = unsure = (
                "format 1 has no name for a partitioned variable, so restore it into the model "
                "that saved it, and save it again"
            )
        report.skipped[item.name.path] = why
    if unsure:
        warnings.warn(f"A variable in {saved.path} was not loaded: {unsure}.", stacklevel=2)


def _check_any_weight_matches(chosen: dict[LiveItem, SavedItem], report: WarmStartReport) -> None:
    """Raises if only an optimizer's step count matches, as it does between any two models."""
    if all(live.in_optimizer and not live.slot_of for live in chosen):
        report.loaded.clear()
        raise ValueError(
            "Nothing matches, so nothing was loaded. Build the model first, and pass it under the "
            f"keyword that it was saved under.\n{report}"
        )
