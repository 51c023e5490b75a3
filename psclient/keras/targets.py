"""Builds a model and calls its loss, whether or not the batches have a target."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from psclient.kinds import Structure
from psclient.tfcompat.keras import fitting
from psclient.tfcompat.keras.exporting import note_inputs
from psclient.tfcompat.keras.optimizers import overridden

COMPILED_LOSS = "the model's compiled loss"


def has_target(element_spec: Structure) -> bool:
    """Returns whether Keras would find a target in a batch of this structure."""
    is_sequence = isinstance(element_spec, tuple | list)
    return is_sequence and len(element_spec) > 1 and element_spec[1] is not None


def check_target(model: keras.Model, step: str, element_spec: Structure) -> None:
    """Raises if the model's method `step` would call its compiled loss with no target.

    A model with a step or a `compute_loss` of its own may find its targets anywhere.
    """
    if model.loss and is_standard(model, step, "compute_loss"):
        require_target(element_spec, COMPILED_LOSS)


def require_target(element_spec: Structure, user: str) -> None:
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


def build(model: keras.Model, element_spec: Structure) -> None:
    """Creates the variables of the model's layers, losses, metrics and optimizer.

    Keras does so without data, but it calls the model as the standard steps do. It can
    fail for a model with its own step, and that failure is ignored. See
    `test_a_model_with_only_a_step`. It would also give the compiled loss and metrics a target of
    `None`, where such a step makes its own. See `test_models_that_need_no_target`.
    """
    note_inputs(model, element_spec[0] if isinstance(element_spec, tuple) else element_spec)
    if not has_target(element_spec) and (
        (model.loss and is_standard(model, "compute_loss"))
        or (fitting.has_compiled_metrics(model) and is_standard(model, "compute_metrics"))
    ):
        return
    try:
        fitting.build_without_data(model, element_spec)
    except (AttributeError, RuntimeError):
        # A step of its own may use the batch in any way, and tracing that makes the variables.
        if is_standard(model, "train_step", "test_step") and not model.built:
            raise


def checking_loss_target(
    model: keras.Model, batch: Structure
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the compiled loss says so if it lacks a target, as `batch` does.

    See `test_a_batch_with_no_target`.
    """
    loss = fitting.compiled_loss(model)
    if loss is None:
        return contextlib.nullcontext()
    original = loss.call

    def call(y_true: Any, *args: Any, **options: Any) -> Any:
        if y_true is None:
            require_target(batch, COMPILED_LOSS)
        return original(y_true, *args, **options)

    return overridden(loss, call=call)
