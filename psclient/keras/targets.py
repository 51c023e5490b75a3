"""Checks that batches have a target, if the model needs one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

COMPILED_LOSS = "the model's compiled loss"


def has_target(element_spec: Any) -> bool:
    """Returns whether Keras would find a target in a batch of this structure."""
    is_sequence = isinstance(element_spec, tuple | list)
    return is_sequence and len(element_spec) > 1 and element_spec[1] is not None


def check_target(model: keras.Model, step: str, element_spec: Any) -> None:
    """Raises if the model's method `step` would call its compiled loss with no target.

    A model with a step or a `compute_loss` of its own may find its targets anywhere.
    """
    if model.loss and is_standard(model, step, "compute_loss"):
        require_target(element_spec, COMPILED_LOSS)


def require_target(element_spec: Any, user: str) -> None:
    """Raises a `ValueError` unless the batches have a target. `user` names what needs it."""
    if not has_target(element_spec):
        is_dict = isinstance(element_spec, Mapping)
        found = f"Each is one dict, with the keys {list(element_spec)}. " if is_dict else ""
        raise ValueError(
            f"The batches have no target, but {user} needs one. {found}A batch must be a tuple "
            "(inputs, target). Name the target's column with label= in from_csv or from_parquet, "
            "or make the tuple with the dataset's .map. With arrays, pass y."
        )


def is_standard(model: keras.Model, *methods: str) -> bool:
    """Returns whether each of these methods of the model is the one that Keras defines."""
    return all(
        getattr(getattr(model, name), "__func__", None) is getattr(keras.Model, name)
        for name in methods
    )
