"""Reading from a functional model's graph what the rows and columns of each weight stand for.

A kernel's rows stand for the features that its layer reads, and a table's rows for the ids that an
*encoder* makes: a lookup, a discretization or a hashing layer. A checkpoint keeps this, so that a
weight can follow its feature or its token to another place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from psclient.checkpoints.names import LiveItem, is_automatic
from psclient.tfcompat.keras.preprocessing import encoder_in
from psclient.tfcompat.keras.state import Call, built_in_kinds, calls_in, is_layer, storage_of
from psclient.variables.dynamic.table import table_of

REMAINDER = "%"
"""Stands for an encoder where the model takes its ids modulo a number."""

_RESHAPES = {"reshape", "flatten", "squeeze", "expanddims", "identity", "cast", "ravel"}
_JOINS = {"concatenate", "concat", "hstack", "stack"}
_MERGES = {"add", "subtract", "multiply", "average", "maximum", "minimum"}
_ONE_HOTS = {"categoryencoding", "onehot", "multihot"}
_BY_COLUMN = {
    "BatchNormalization",
    "BatchNormalizationBase",
    "LayerNormalization",
    "Normalization",
    "PReLU",
    "RMSNormalization",
}
_MOST_REPEATS = 1024  # of a feature in a flattened sequence, beyond which it counts as one feature


class Feature(NamedTuple):
    """Some adjacent columns of a tensor, known by where they come from.

    Attributes:
        operation: The kind of operation that made them. An input or a layer with weights has none.
        weights: The name of a weight of each layer with weights that they come from directly.
        inputs: The names of the model's inputs that they come from.
        encoder: The name of the encoder, if there is a column for each of its ids.
    """

    operation: str
    weights: tuple[str, ...]
    inputs: tuple[str, ...]
    width: int
    encoder: str = ""

    def __str__(self) -> str:
        layers = [weight.rpartition("/")[0] for weight in self.weights]
        sources = ", ".join(layers or filter(None, self.inputs)) or "an input"
        return f"{self.operation}({sources})" if self.operation else sources


Features = tuple[Feature, ...]


class Layout(NamedTuple):
    """What one weight's positions stand for, as far as the graph tells.

    Attributes:
        rows: The features along its first axis.
        columns: The features along the last axis of a kernel whose outputs are merged with them.
        reads: The features that its layer reads in a way that is not known.
        encoders: The names of the encoders whose ids reach its layer.
        by_id: Whether it is a table that gets those ids just as they were made.
    """

    rows: Features = ()
    columns: Features = ()
    reads: Features = ()
    encoders: tuple[str, ...] = ()
    by_id: bool = False


class Layouts(NamedTuple):
    """The layouts of some weights, and the encoders of which every use is among them."""

    of: dict[LiveItem, Layout]
    followed: set[str]


class _Origin(NamedTuple):
    """Where a tensor comes from. Flattened, it is `features` over and over."""

    features: Features
    encoders: frozenset[str] = frozenset()
    is_ids: bool = False  # whether it holds the unchanged ids of its one encoder
    dense: Any = None  # the `Dense` layer whose columns it has


def layouts_of(items: Sequence[LiveItem]) -> Layouts:
    """Returns the layouts of the weights in each functional or sequential model of `items`."""
    tracer = _Tracer(items)
    for item in items:  # an outer model comes before those in it
        if is_layer(item.thing) and id(item.thing) not in tracer.entered:
            for origin in tracer.run(item.thing, None) or ():
                tracer.escaped |= origin.encoders | {each.encoder for each in origin.features}
    return Layouts(tracer.layouts, tracer.met - tracer.escaped)


class _Tracer:
    """Follows features and ids through the calls of functional models."""

    def __init__(self, items: Sequence[LiveItem]) -> None:
        self.layouts: dict[LiveItem, Layout] = {}
        self.entered: set[int] = set()
        self.met: set[str] = set()
        self.escaped: set[str] = set()  # the encoders whose ids go where no graph shows
        self._items = {id(item.thing): item for item in items}

    def run(self, model: Any, given: list[_Origin] | None) -> list[_Origin] | None:
        """Returns the origins of a model's outputs, or `None` if it has no graph."""
        graph = calls_in(model)
        if not graph or (given and len(given) != len(graph[0])):
            return None
        inputs, outputs, calls = graph
        self.entered.add(id(model))
        origins = dict(zip(map(id, inputs), given or map(_of_input, inputs), strict=True))

        def origin(tensor: Any) -> _Origin:
            return origins.get(id(tensor)) or _of_input(tensor)

        for call in calls:
            inner = call.operation
            made = self.run(inner, [*map(origin, call.inputs)]) if is_layer(inner) else None
            if not made:
                data = [each for each in call.inputs if not _is_mask(each)] or call.inputs
                call = call._replace(inputs=data)
                made = self._origins_after(call, [*map(origin, data)])
            origins.update(zip(map(id, call.outputs), made, strict=False))
        return [*map(origin, outputs)]

    def _origins_after(self, call: Call, given: list[_Origin]) -> list[_Origin]:
        layer = call.operation
        weights = [self._items.get(id(each)) for each in getattr(layer, "weights", ())]
        own = [item for item in weights if item and not item.incidental]
        if not own or encoder_in(layer):
            first = self._after_operation(call, given)
            rest = [_Origin(_made_by(_kind(layer), given, out)) for out in call.outputs[1:]]
            return [_Origin(first.features) if _is_mask(call.outputs[0]) else first, *rest]
        kinds, features = built_in_kinds(layer), _spanning(given[0], _width(call.inputs[0]))
        encoders = frozenset().union(*(origin.encoders for origin in given))
        if _BY_COLUMN.intersection(kinds):
            for item in own:
                by_column = tuple(item.thing.shape) == (_width(call.inputs[0]),)
                self._note(item, Layout(rows=features) if by_column else Layout())
            return [_Origin(features, encoders)]
        if "Dense" in kinds:
            for item in own[:1]:
                self._note(item, Layout(rows=features, encoders=(*sorted(encoders),)))
        elif _is_table(layer, own):
            by_id = not encoders or (given[0].is_ids and encoders == given[0].encoders)
            self._note(own[0], Layout(encoders=(*sorted(encoders),), by_id=by_id))
        else:
            self.escaped |= encoders
            reads = tuple(feature for origin in given for feature in origin.features)
            for item in own if any(o.features[1:] or o.features[0].encoder for o in given) else ():
                self._note(item, Layout(reads=reads))
        name, dense = (own[0].name.path,), layer if "Dense" in kinds else None
        made = [_made_by("", given, out)[0]._replace(weights=name) for out in call.outputs]
        return [_Origin((feature,), dense=dense) for feature in made]

    def _after_operation(self, call: Call, given: list[_Origin]) -> _Origin:
        """Returns the origin of the first output of an operation that has no weights."""
        kind, output, first = _kind(call.operation), call.outputs[0], given[0]
        encoders = frozenset().union(*(origin.encoders for origin in given))
        opaque = _Origin(_made_by(kind, given, output), encoders)
        if item := self._items.get(id(encoder_in(call.operation))):
            self.met.add(name := item.name.path)
            if item.thing.output_mode == "int":
                return _Origin(opaque.features, encoders | {name}, is_ids=not encoders)
            return _Origin((opaque.features[0]._replace(operation="", encoder=name),), encoders)
        if kind in _ONE_HOTS and first.is_ids:
            return _Origin((opaque.features[0]._replace(operation="", encoder=min(encoders)),))
        if kind in _RESHAPES:
            return first
        if kind == "getitem":
            index = repr(call.other_arguments)
            part = opaque.features[0]._replace(inputs=(*opaque.features[0].inputs, index))
            return first._replace(features=(part,), dense=None)
        if kind in ("mod", "floormod"):
            return opaque._replace(encoders=encoders | {REMAINDER})
        if kind in _JOINS:
            return opaque._replace(features=_joined(call, given) or opaque.features)
        if len(given) == 1 and tuple(call.inputs[0].shape) == tuple(output.shape):
            return first._replace(is_ids=False)
        joined = {origin.features for origin in given if origin.features[1:]}
        if kind in _MERGES and len(joined) == 1:
            (features,) = joined
            if sum(feature.width for feature in features) == _width(output):
                for origin in given:
                    self._note_outputs(origin.dense, features)
                return opaque._replace(features=features)
        self.escaped |= {feature.encoder for origin in given for feature in origin.features}
        return opaque

    def _note(self, item: LiveItem, layout: Layout) -> None:
        """Records a weight's layout. Of a layer that is used again, only the encoders add up."""
        known = self.layouts.setdefault(item, layout)
        encoders = (*dict.fromkeys([*known.encoders, *layout.encoders]),)
        self.layouts[item] = known._replace(encoders=encoders, by_id=known.by_id and layout.by_id)

    def _note_outputs(self, dense: Any, features: Features) -> None:
        """Records that a `Dense` layer has an output for each column, as in a cross network."""
        if dense is not None and dense.units == sum(feature.width for feature in features):
            kernel, *bias = (self._items[id(weight)] for weight in dense.weights[:2])
            self.layouts[kernel] = self.layouts[kernel]._replace(columns=features)
            self.layouts.update({item: Layout(rows=features) for item in bias if dense.use_bias})


def _of_input(tensor: Any) -> _Origin:
    layer = getattr(tensor, "_keras_history", [None])[0]
    name = "" if layer is None or is_automatic(layer.name, layer) else layer.name
    return _Origin((Feature("", (), (name,), _width(tensor)),))


def _made_by(operation: str, given: Sequence[_Origin], output: Any) -> Features:
    """Returns an output as one feature, which is made of all that is `given`."""
    features = [feature for origin in given for feature in origin.features]
    weights = sorted({weight for feature in features for weight in feature.weights})
    inputs = sorted({name for feature in features for name in feature.inputs})
    return (Feature(operation, tuple(weights), tuple(inputs), _width(output)),)


def _spanning(origin: _Origin, width: int) -> Features:
    """Returns the features in so many adjacent elements of a tensor."""
    repeats, rest = divmod(width, sum(feature.width for feature in origin.features))
    if rest or repeats > _MOST_REPEATS:
        return (_made_by("reshape", [origin], None)[0]._replace(width=width),)
    return origin.features * repeats


def _joined(call: Call, given: Sequence[_Origin]) -> Features:
    """Returns the features of tensors that are joined end to end, or none if they are not."""
    shape = tuple(call.outputs[0].shape)
    numbers = [each for each in call.other_arguments if isinstance(each, int)]
    default = 1 if _kind(call.operation) == "hstack" else 0
    axis = getattr(call.operation, "axis", numbers[0] if numbers else default)
    if not axis or None in shape[(axis := axis % len(shape)) :]:
        return ()
    sizes = [math.prod(tuple(tensor.shape)[axis:]) for tensor in call.inputs]
    return tuple(each for pair in zip(given, sizes, strict=True) for each in _spanning(*pair))


def _is_table(layer: Any, own: Sequence[LiveItem]) -> bool:
    if "Embedding" in built_in_kinds(layer) or table_of(storage_of(own[0].thing)):
        return True
    return len(own) == 1 and own[0].may_grow and len(own[0].thing.shape) == 2


def _kind(operation: Any) -> str:
    """Returns what an operation does, in the same word for a layer and for a function."""
    name = getattr(operation, "symbol", None) or type(operation).__name__  # tf-keras has a symbol
    return name.rpartition(".")[2].replace("_", "").lower()


def _width(tensor: Any) -> int:
    shape = tuple(getattr(tensor, "shape", ()))
    return (shape[1:] and shape[-1]) or 1


def _is_mask(tensor: Any) -> bool:
    return getattr(tensor.dtype, "name", tensor.dtype) == "bool"
