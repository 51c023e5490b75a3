"""`ScoringStep`: the step of `predict_to_parquet`, which makes a batch into columns."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from psclient.data.writers.row_ops import add_rows
from psclient.keras.steps import rows_of
from psclient.kinds import Structure

_MOST_TRIES = 32  # to find the kept columns that a model cannot take


@dataclass(eq=False, repr=False)
class ScoringStep:
    """Runs a model on a batch, and gives its worker the outputs and the kept columns.

    Attributes:
        predict: Takes a batch, and returns the model's outputs.
        keep: The names of the columns to keep.
        label: The name of the batch's target, if that is known.
    """

    model: keras.Model
    predict: Callable[[Structure], Structure]
    keep: Sequence[str]
    label: str | None

    def score(self, batch: Structure, part: tf.Tensor) -> tf.Tensor:
        """Adds the batch's rows to a part, and returns the bytes that they take."""
        features, target, _ = keras.utils.unpack_x_y_sample_weight(batch)
        columns = self._kept(features, target)
        rows = rows_of((None, [*columns.values()][0]) if columns else batch)
        outputs = [*self._named(self._outputs(batch, features))]
        if not outputs:
            raise ValueError("The model returns no outputs, so there is nothing to write.")
        for name, output in outputs:
            if name in columns:
                other = "a column in keep" if name in self.keep else "another output"
                raise ValueError(f"The output {name!r} has the same name as {other}. Rename one.")
            columns[name] = output
        return add_rows(part, columns, rows)

    def _kept(self, features: Structure, target: Structure) -> dict[str, Any]:
        targets = {self.label: target} if self.label and tf.is_tensor(target) else target
        found = {
            name: column
            for group in (targets, features)
            for name, column in (group.items() if isinstance(group, Mapping) else ())
            if tf.is_tensor(column)
        }
        if missing := [name for name in self.keep if name not in found]:
            has = f"the columns {[*found]}" if found else "no names. Make their features a dict"
            raise ValueError(f"keep names {missing[0]!r}, but the batches have {has}.")
        return {name: found[name] for name in self.keep}

    def _outputs(self, batch: Structure, features: Structure) -> Structure:
        """Returns the outputs for the first choice of inputs that the model can be traced with."""
        errors = []
        for inputs in itertools.islice(self._choices(features), _MOST_TRIES):
            given = (inputs, *batch[1:]) if isinstance(batch, tuple | list) else inputs
            try:
                with warnings.catch_warnings():  # Keras warns of a failed build, and then raises
                    warnings.filterwarnings("ignore", "Layer .* looks like it has unbuilt state")
                    return tf.function(self.predict, autograph=False)(given)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _choices(self, features: Structure) -> Iterator[Structure]:
        """Yields the inputs that the model may take: those it was built for, then ever fewer."""
        if not isinstance(features, Mapping):
            yield features
            return
        kept = [name for name in self.keep if name in features]

        def without(names: Any) -> dict[str, Any]:
            return {name: column for name, column in features.items() if name not in names}

        model = self.model
        is_graph = isinstance(model, keras.Function | keras.Sequential)
        if is_graph and (inputs := getattr(model, "inputs", None)):
            structure = inputs if isinstance(model, keras.Sequential) else model.input
            names = [*structure] if isinstance(structure, Mapping) else [i.name for i in inputs]
            taken = without(features.keys() - names)
            if len(inputs) > 1 or isinstance(structure, Mapping):
                yield taken or features
            elif len(only := taken or without(kept) or features) == 1:
                yield from only.values()
        elif isinstance(built := (model.get_build_config() or {}).get("input_shape"), Mapping):
            yield without({*kept} - built.keys())
        for count in range(len(kept) + 1):
            yield from map(without, itertools.combinations(kept, count))

    def _named(self, outputs: Structure) -> Iterator[tuple[str, Any]]:
        """Yields each output with its name. That of a nested one is its path."""
        found = keras.tree.flatten_with_path(outputs)
        names = getattr(self.model, "output_names", ())
        if isinstance(self.model, keras.Sequential):
            names = [self.model.layers[-1].name]
        fits = len({*names}) == len(names) == len(found)
        for index, (path, output) in enumerate(found):
            if not any(isinstance(key, str) for key in path):
                path = [names[index]] if fits else ["output", *path]
            if output is not None:
                yield "_".join(map(str, path)), output
