"""What an object is called in a checkpoint, and what else is known of it. See `naming`."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import tensorflow as tf

from psclient.kinds import Layer, Trackable, Variable
from psclient.tfcompat.checkpoints import is_mutable_table
from psclient.tfcompat.keras.state import is_keras, storage_of
from psclient.tfcompat.variables import is_plain_variable, parts_of
from psclient.variables.registry import variable_registry

_Item = TypeVar("_Item")


class Name(NamedTuple):
    """What an object is called in a checkpoint.

    Attributes:
        path: Its labels from the root on, such as "model/dense[2 of 3]/kernel".
        stem: The same without the places among equals, such as "model/dense/kernel".
        given: The names on that path that the user chose.
        loose: Its path if no name that looks automatic counts, as for the stem. A model that is
            loaded from a file has such names as chosen ones. It is empty if it equals `path`.
    """

    path: str = ""
    stem: str = ""
    given: frozenset[str] = frozenset()
    loose: str = ""

    def is_inside(self, outer: Name) -> bool:
        """Returns whether it names something that the object `outer` holds."""
        return any(
            ours.startswith(f"{theirs}/")
            for ours, theirs in ((self.path, outer.path), (loose_path(self), loose_path(outer)))
        )

    def child(self, label: str, place: str = "", given: frozenset[str] = frozenset()) -> Name:
        above = [f"{text}/" if text else "" for text in (self.path, self.stem)]
        return Name(above[0] + label + place, above[1] + label, self.given | given)

    def contradicts(self, other: Name) -> bool:
        """Returns whether each has a chosen name that the other lacks, so they are not one."""
        return not (self.given <= other.given or other.given <= self.given)


def loose_path(name: Name) -> str:
    return name.loose or name.path


class SlotKind(NamedTuple):
    """The kind of an optimizer's slot: the optimizer's class name and the slot's name.

    `optimizer` is a class's name, or empty if unknown.
    """

    optimizer: str
    name: str


@dataclass(eq=False)
class LiveItem:
    """One object of the running program, with its name.

    Attributes:
        node: Its number in TensorFlow's graph of objects, or `None` if that graph misses it.
        slot_of: For an optimizer's slot, the variable that it belongs to, and its kind.
        layer: The layer that it is directly inside, if any.
        in_optimizer: Whether it is an optimizer's own state.
        incidental: Whether it is a seed, a metric or what `adapt` counts with, which a checkpoint
            need not have.
        may_grow: Whether its first dimension may count ids, so that new rows go at the end.
    """

    thing: Trackable
    name: Name
    node: int | None
    slot_of: tuple[LiveItem, SlotKind] | None = None
    layer: Layer = None
    in_optimizer: bool = False
    incidental: bool = False
    may_grow: bool = True

    @property
    def is_variable(self) -> bool:
        return is_variable(self.thing)

    @property
    def is_weight(self) -> bool:
        """Whether it is a variable that is trained."""
        return self.is_variable and (parts_of(self.thing) or [self.thing])[0].trainable

    @property
    def is_model_state(self) -> bool:
        """Whether it is a variable or a mutable table that results may depend on."""
        has_state = self.is_variable or is_mutable_table(self.thing)
        return has_state and not (self.incidental or self.in_optimizer)

    @property
    def own_name(self) -> str:
        """What Keras or TensorFlow calls it in this run."""
        return own_name_of(self.thing)


def is_variable(thing: Trackable) -> bool:
    """Returns whether `thing` is a variable: TensorFlow's, a partitioned one, or Keras's own."""
    return isinstance(thing, tf.Variable) or bool(parts_of(thing)) or is_keras(thing, "Variable")


def own_name_of(variable: Variable) -> str:
    """Returns the name of a variable in this run, even if it is partitioned."""
    stored = storage_of(variable)
    if is_plain_variable(stored):
        return variable_registry().entry_of(stored).tensorflow_name
    return str(getattr(variable, "path", variable.name)).partition(":")[0]


def owner_by_name(slot_name: str, variables: Mapping[str, _Item]) -> tuple[_Item, str] | None:
    """Returns the variable and the kind of a slot that tf-keras has named "kind/variable"."""
    steps = slot_name.split("/")
    for at in range(1, len(steps)):
        if (name := "/".join(steps[at:])) in variables:
            return variables[name], steps[at - 1]
    return None


def is_automatic(name: str, layer: Layer) -> bool:
    """Returns whether `name` is of the form that Keras gives to a layer, or a module, like this."""
    bare = re.sub(r"^(forward|backward)_|(_\d+)+$", "", name).replace("_", "")
    kinds = {kind.__name__.replace("_", "").lower() for kind in type(layer).__mro__}
    return bare in kinds or bare == "kerastensor"


def listed(names: Sequence[str]) -> str:
    """Returns the first ten names for an error, and how many more there are."""
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")


def unique_by(items: Iterable[_Item], key: Callable[[_Item], str]) -> dict[str, _Item]:
    """Returns items by their keys, without those whose key is empty or is shared."""
    keyed = [(key(item), item) for item in items]
    counts = collections.Counter(name for name, _ in keyed)
    return {name: item for name, item in keyed if name and counts[name] == 1}
