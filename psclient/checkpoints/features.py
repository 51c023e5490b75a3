"""The features that make up a tensor, and which of today's is which of a checkpoint's."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple


class Feature(NamedTuple):
    """Some adjacent columns of a tensor, known by where they come from.

    Attributes:
        operation: The kind of operation that made them. An input or a layer with weights has none.
        weights: The name of a weight of each layer with weights that they come from directly.
        inputs: The names of the model's inputs that they come from.
        encoder: The name of the encoder, if there is a column for each of its ids.
        transforms: The operations that have since changed each column by itself, such as "log".
        order: The sources of joined features that went into them, if their order may matter.
    """

    operation: str
    weights: tuple[str, ...]
    inputs: tuple[str, ...]
    width: int
    encoder: str = ""
    transforms: tuple[str, ...] = ()
    order: tuple[str, ...] = ()

    def __str__(self) -> str:
        layers = [weight.rpartition("/")[0] for weight in self.weights]
        sources = ", ".join(layers or filter(None, self.inputs)) or "an input"
        return f"{self.operation}({sources})" if self.operation else sources

    @property
    def sources(self) -> tuple[str, ...]:
        """The weights that it comes from directly, or else the inputs."""
        return self.weights or self.inputs

    def renamed(self, saved_names: Mapping[str, str]) -> Feature:
        """Returns it with the names that its weights have in a checkpoint."""
        weights = sorted(saved_names.get(name, f"+{name}") for name in self.weights)
        order = (saved_names.get(name, name) for name in self.order)
        return self._replace(weights=(*weights,), order=(*order,))


Features = tuple[Feature, ...]


def width_of(features: Iterable[Feature]) -> int:
    return sum(feature.width for feature in features)


def pair_features(now: Sequence[Feature], before: Sequence[Feature]) -> dict[int, int]:
    """Returns the number in `before` of each feature in `now` that was there, by its own number."""
    pairs: dict[int, int] = {}

    def pair_equals(key: Callable[[Feature], Feature]) -> tuple[_Groups, _Groups]:
        """Pairs those that occur as often on each side, and returns the others."""
        ours, theirs = _grouped(now, key, pairs), _grouped(before, key, pairs.values())
        for each in [each for each in ours if len(ours[each]) == len(theirs.get(each, ()))]:
            pairs.update(zip(ours.pop(each), theirs.pop(each), strict=True))
        return ours, theirs

    pair_equals(_identity)
    ours, theirs = pair_equals(lambda feature: _identity(feature)._replace(transforms=()))
    uses = collections.Counter(each.weights for each in (*ours, *theirs, *(now[n] for n in pairs)))

    def is_related(a: Feature, b: Feature) -> bool:
        """Whether one is the other with more sources, as the sum of all tables is."""
        if (a.operation, a.width, a.encoder) != (b.operation, b.width, b.encoder):
            return False
        if not (a.weights or b.weights):
            return a.inputs != b.inputs and _nested(a.inputs, b.inputs)
        is_sole_use = a.weights == b.weights and uses[a.weights] == 2
        overlap = not set(a.inputs).isdisjoint(b.inputs)
        return _nested(a.weights, b.weights) and (is_sole_use or overlap)

    related = [(a, b) for a in ours for b in theirs if is_related(a, b)]
    counts = [collections.Counter(side) for side in zip(*related, strict=True)]
    for a, b in related:
        if counts[0][a] == counts[1][b] == 1 and len(ours[a]) == len(theirs[b]):
            pairs.update(zip(ours[a], theirs[b], strict=True))
    return pairs


_Groups = dict[Feature, list[int]]


def _grouped(
    features: Sequence[Feature], key: Callable[[Feature], Feature], taken: Iterable[int]
) -> _Groups:
    groups: _Groups = {}
    for number in sorted(set(range(len(features))).difference(taken)):
        groups.setdefault(key(features[number]), []).append(number)
    return groups


def _identity(feature: Feature) -> Feature:
    """Returns what makes a feature the same one. A vocabulary may change its size and its name."""
    feature = feature._replace(order=())
    return feature._replace(width=0, encoder="*") if feature.encoder else feature


def _nested(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    return bool(a and b) and (set(a) <= set(b) or set(b) <= set(a))
