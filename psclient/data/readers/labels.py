"""Takes the label out of a batch of columns, so that the batch can go straight into `fit`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

Label = str | Sequence[str] | None


def label_splitter(label: Label, names: Collection[str]) -> Callable[[dict[str, Any]], Any]:
    """Checks `label` against the columns' `names`, and returns a function of a dict of columns.

    That function returns the pair of the other columns and the label's column, or of the other
    columns and a dict of labels if `label` is a list. With no label it returns the dict as it is.
    """
    if label is None:
        return lambda columns: columns
    labels = list(label) if isinstance(label, list | tuple) and label else [label]
    for name in labels:
        if not isinstance(name, str) or name not in names:
            raise ValueError(f"The label {name!r} is not one of the columns, {list(names)}.")

    def split(columns: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        features = {name: column for name, column in columns.items() if name not in labels}
        if isinstance(label, str):
            return features, columns[label]
        return features, {name: columns[name] for name in label}

    return split
