"""Reading from a functional model's graph what the rows and columns of each weight stand for.

A kernel's rows stand for the features that its layer reads, and a table's rows for the ids that an
*encoder* makes: a lookup, a discretization or a hashing layer. A checkpoint keeps this, so that a
weight can follow its feature or its token to another place.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from psclient.checkpoints.features import Feature, Features, width_of
from psclient.checkpoints.names import LiveItem, is_automatic
from psclient.kinds import Layer, Trackable
from psclient.tfcompat.keras.graphs import (
    Call,
    dtype_name,
    graph_of,
    is_numbered_input,
    operation_kind,
    shape_of,
)
from psclient.tfcompat.keras.preprocessing import encoder_in
from psclient.tfcompat.keras.state import built_in_kinds, is_layer, storage_of
from psclient.tfcompat.variables import parts_of
from psclient.variables.stored.dynamic import table_of

REMAINDER = "%"
"""Stands for an encoder where the model takes its ids modulo a number."""

_RESHAPES = {"reshape", "flatten", "squeeze", "expanddims", "identity", "cast", "ravel", "totensor"}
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


class Layout(NamedTuple):
    """What one weight's positions stand for, as far as the graph tells.

    Attributes:
        rows: The features along its first axis.
        columns: The features along the last axis of a kernel whose outputs are merged with them.
        reads: The features that its layer reads in a way that is not known.
        sources: The `Feature.sources` of all that its layer reads.
        encoders: The names of the encoders whose ids reach its layer.
        by_id: Whether it is a table that gets those ids just as they were made.
    """

    rows: Features = ()
    columns: Features = ()
    reads: Features = ()
    sources: tuple[str, ...] = ()
    encoders: tuple[str, ...] = ()
    by_id: bool = False


class Layouts(NamedTuple):
    """What the graphs of some models show.

    Attributes:
        of: The layout of each weight, after those of the layers that feed it.
        followed: The encoders whose ids go only where a graph shows.
        heads: The id of each `Dense` layer that makes a graph's output.
    """

    of: dict[LiveItem, Layout]
    followed: set[str]
    heads: set[int]


class _Origin(NamedTuple):
    """Where a tensor comes from. Flattened, it is `features` over and over."""

    features: Features
    encoders: frozenset[str] = frozenset()
    is_ids: bool = False  # whether it holds the unchanged ids of its one encoder
    dense: Any = None  # the `Dense` layer whose columns it has


def layouts_of(items: Sequence[LiveItem]) -> Layouts:
    """Returns the layouts of the weights in each functional or sequential model of `items`."""
    merged: dict[int, Features] = {}
    layouts = _Tracer(items, merged).run_all()
    return _Tracer(items, merged).run_all() if merged else layouts


class _Tracer:
    """Follows features and ids through the calls of functional models.

    Args:
        merged: By the id of a `Dense` layer, the features that its outputs are merged with, as in a
            cross network. The merge comes later than the layer, so only a second tracer has them.
    """

    def __init__(self, items: Sequence[LiveItem], merged: dict[int, Features]) -> None:
        self._merged = merged
        self._items = {id(each): item for item in items for each in _with_parts(item.thing)}
        self._layouts: dict[LiveItem, Layout] = {}
        self._entered: set[int] = set()
        self._met: set[str] = set()
        self._escaped: set[str] = set()  # the encoders whose ids go where no graph shows
        self._read_by: dict[str, frozenset[str]] = {}  # the encoders of each table

    def run_all(self) -> Layouts:
        heads = set()
        for item in self._items.values():  # an outer model comes before those in it
            if is_layer(item.thing) and id(item.thing) not in self._entered:
                for origin in self._run(item.thing, None) or ():
                    self._escaped |= origin.encoders | {each.encoder for each in origin.features}
                    heads.add(id(origin.dense))
        return Layouts(self._layouts, self._met - self._escaped, heads)

    def _run(self, model: Any, given: list[_Origin] | None) -> list[_Origin] | None:
        """Returns the origins of a model's outputs, or `None` if it has no graph."""
        graph = graph_of(model)
        if not graph or (given and len(given) != len(graph.inputs)):
            return None
        self._entered.add(id(model))
        origins = dict(zip(map(id, graph.inputs), given or (), strict=False))

        def origin(tensor: Any) -> _Origin:
            return origins.get(id(tensor)) or _of_input(tensor, graph.keys.get(id(tensor), ""))

        for call in graph.calls:
            inner = call.operation
            made = self._run(inner, [*map(origin, call.inputs)]) if is_layer(inner) else None
            if not made and call.inputs and call.outputs:
                data = [each for each in call.inputs if not _is_mask(each)] or call.inputs
                made = self._origins_after(call._replace(inputs=data), [*map(origin, data)])
            origins.update(zip(map(id, call.outputs), made or (), strict=False))
        return [*map(origin, graph.outputs)]

    def _origins_after(self, call: Call, given: list[_Origin]) -> list[_Origin]:
        layer = call.operation
        weights = dict.fromkeys(self._items.get(id(each)) for each in getattr(layer, "weights", ()))
        own = [item for item in weights if item and not item.incidental]
        if not own or encoder_in(layer):
            first = self._after_operation(call, given)
            rest = [
                _Origin((_made_by(operation_kind(layer), given, out),)) for out in call.outputs[1:]
            ]
            return [_Origin(first.features) if _is_mask(call.outputs[0]) else first, *rest]
        kinds, encoders = built_in_kinds(layer), _encoders_in(given)
        features = _spanning(given[0], _width(call.inputs[0]))
        base = Layout(sources=_distinct(s for each in _features_in(given) for s in each.sources))
        if _BY_COLUMN.intersection(kinds):
            for item in own:
                by_column = tuple(item.thing.shape) == (width_of(features),)
                self._note(item, base._replace(rows=features if by_column else ()))
            return [given[0]._replace(encoders=encoders, is_ids=False)]
        name = min(own, key=lambda item: (len(item.thing.shape) != 2, item.name.path)).name.path
        if "Dense" in kinds:
            columns = self._merged.get(id(layer), ())
            self._note_dense(own, base._replace(encoders=(*sorted(encoders),)), features, columns)
            return [_Origin(columns or _outputs_of(name, call, given, 0), dense=layer)]
        if _is_table(call, own):
            by_id = not encoders or (given[0].is_ids and encoders == given[0].encoders)
            self._read_by[name] = encoders | self._read_by.get(name, frozenset())
            for item in own:
                by_row = base._replace(encoders=(*sorted(encoders),), by_id=by_id)
                is_first = item is own[0] and "Embedding" not in kinds
                self._note(item, by_row if is_first or _counts_rows(item) else base)
        else:
            self._escaped |= encoders
            for item in own:
                self._note(item, base._replace(reads=_read_by_position(call, given, own)))
        return [_Origin(_outputs_of(name, call, given, n)) for n in range(len(call.outputs))]

    def _note_dense(
        self, own: Sequence[LiveItem], base: Layout, rows: Features, columns: Features
    ) -> None:
        for item in own:
            layout = base._replace(encoders=())
            if len(item.thing.shape) == 1:
                layout = layout._replace(rows=columns)
            elif _counts_rows(item):
                layout = base._replace(rows=rows)
            if item.name.path.endswith(("/kernel", "/lora_kernel_b")):
                layout = layout._replace(columns=columns)
            self._note(item, layout)

    def _after_operation(self, call: Call, given: list[_Origin]) -> _Origin:
        """Returns the origin of the first output of an operation that has no weights."""
        kind, output, first = operation_kind(call.operation), call.outputs[0], given[0]
        encoders, made = _encoders_in(given), _made_by(kind, given, output)
        if item := self._items.get(id(encoder_in(call.operation))):
            self._met.add(name := item.name.path)
            if item.thing.output_mode == "int":
                return _Origin((made,), encoders | {name}, is_ids=not encoders)
            return _Origin((made._replace(operation="", encoder=name),), encoders)
        if kind in _ONE_HOTS and first.is_ids:
            return _Origin((made._replace(operation="", encoder=min(encoders)),))
        if kind in _RESHAPES:
            return first
        if kind == "getitem":
            inputs, order = (*made.inputs, repr(call.other_arguments)), _order_in(given)
            return first._replace(features=(made._replace(inputs=inputs, order=order),), dense=None)
        if kind in ("mod", "floormod"):
            return _Origin((made,), encoders | {REMAINDER})
        if kind in _JOINS:
            return _Origin(_joined(call, given) or (made,), encoders)
        if len(given) == 1 and shape_of(call.inputs[0]) == shape_of(output):
            changed = (e._replace(transforms=(*e.transforms, kind)) for e in first.features)
            return first._replace(features=(*changed,), is_ids=False)
        # Ids that meet the rows of their own table serve as a mask, or to count them.
        encoders = encoders.difference(*(self._read_by.get(name, ()) for name in made.weights))
        if kind in _MERGES and (features := _aligned(given, output)):
            for dense in (origin.dense for origin in given if origin.dense is not None):
                if dense.units == width_of(features):
                    self._merged.setdefault(id(dense), features)
            return _Origin(features, encoders)
        self._escaped |= {feature.encoder for feature in _features_in(given)}
        return _Origin((made,), encoders)

    def _note(self, item: LiveItem, layout: Layout) -> None:
        """Records a weight's layout. If its layer is used again, sources and encoders add up."""
        known = self._layouts.setdefault(item, layout)
        self._layouts[item] = known._replace(
            sources=_distinct([*known.sources, *layout.sources]),
            encoders=_distinct([*known.encoders, *layout.encoders]),
            by_id=known.by_id and layout.by_id,
        )


def _of_input(tensor: Any, key: str) -> _Origin:
    layer: Layer = getattr(tensor, "_keras_history", [None])[0]
    is_unnamed = layer is None or is_automatic(layer.name, layer) or is_numbered_input(layer)
    return _Origin((Feature("", (), (key if is_unnamed else layer.name,), _width(tensor)),))


def _made_by(operation: str, given: Sequence[_Origin], output: Any) -> Feature:
    """Returns an output as one feature, which is made of all that is `given`.

    One that is no larger than a feature is taken for a sum or the like, in which order is lost.
    """
    features = _features_in(given)
    weights = sorted({weight for feature in features for weight in feature.weights})
    inputs = sorted({name for feature in features for name in feature.inputs})
    is_sum = _size(output, 1) in (1, *(feature.width for feature in features))
    order = _distinct(s for each in features for s in each.order) if is_sum else _order_in(given)
    return Feature(operation, tuple(weights), tuple(inputs), _width(output), order=order)


def _order_in(given: Sequence[_Origin]) -> tuple[str, ...]:
    return _distinct(
        source
        for origin in given
        for each in origin.features
        for source in each.order or (each.sources if origin.features[1:] else ())
    )


def _outputs_of(weight: str, call: Call, given: Sequence[_Origin], number: int) -> Features:
    """Returns what a layer with weights makes: one feature, or one for each in a stack of them."""
    output, stack = call.outputs[number], given[0].features
    parts = [given]
    if shape_of(call.inputs[0])[1:-1] == shape_of(output)[1:-1] == (len(stack),):
        if all(each.width == _width(call.inputs[0]) for each in stack) and stack[1:]:
            parts = [[_Origin((each,))] for each in stack]
    return tuple(_made_by("", p, output)._replace(weights=(weight,), order=()) for p in parts)


def _read_by_position(call: Call, given: Sequence[_Origin], own: Sequence[LiveItem]) -> Features:
    """Returns the joined features that the weights of a layer of any other kind may stand for.

    Where no weight has an entry for each of a stack of features, as in attention, there are none.
    """
    sizes = {size for item in own for size in item.thing.shape}
    read = [
        origin.features
        if sizes.intersection([*shape_of(tensor)[1:-1], _size(tensor, 1)])
        else _spanning(origin, _width(tensor))
        for origin, tensor in zip(given, call.inputs, strict=True)
    ]
    is_joined = any(each[1:] or each[0].encoder for each in read)
    return tuple(feature for each in read for feature in each) if is_joined else ()


def _spanning(origin: _Origin, width: int) -> Features:
    """Returns the features in so many adjacent elements of a tensor."""
    repeats, rest = divmod(width, width_of(origin.features))
    if rest or repeats > _MOST_REPEATS:
        return (_made_by("reshape", [origin], None)._replace(width=width),)
    return origin.features * repeats


def _joined(call: Call, given: Sequence[_Origin]) -> Features:
    """Returns the features of tensors that are joined end to end, or none if they are not."""
    shape = shape_of(call.outputs[0])
    numbers = [each for each in call.other_arguments if isinstance(each, int)]
    default = 1 if operation_kind(call.operation) == "hstack" else 0
    axis = getattr(call.operation, "axis", numbers[0] if numbers else default)
    if not (axis and shape) or None in shape[(axis := axis % len(shape)) :]:
        return ()
    sizes = [_size(tensor, axis) for tensor in call.inputs]
    return tuple(each for pair in zip(given, sizes, strict=True) for each in _spanning(*pair))


def _aligned(given: Sequence[_Origin], output: Any) -> Features:
    """Returns the features of merged tensors, if the joined ones among them line up."""
    joined = [origin.features for origin in given if origin.features[1:]]
    if len({tuple((each.inputs, each.width) for each in features) for features in joined}) != 1:
        return ()
    return joined[0] if width_of(joined[0]) in (_width(output), _size(output, 1)) else ()


def _is_table(call: Call, own: Sequence[LiveItem]) -> bool:
    if "Embedding" in built_in_kinds(call.operation) or table_of(storage_of(own[0].thing)):
        return True
    takes_ids = dtype_name(call.inputs[0]).startswith(("int", "uint", "string"))
    return takes_ids and len(own) == 1 and own[0].may_grow and len(own[0].thing.shape) in (1, 2)


def _counts_rows(item: LiveItem) -> bool:
    """Returns whether a weight of a `Dense` or an `Embedding` has a row for each input or id."""
    return not item.name.path.endswith(("/lora_kernel_b", "/lora_embeddings_b"))


def _features_in(given: Sequence[_Origin]) -> list[Feature]:
    return [feature for origin in given for feature in origin.features]


def _encoders_in(given: Sequence[_Origin]) -> frozenset[str]:
    return frozenset().union(*(origin.encoders for origin in given))


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return (*dict.fromkeys(names),)


def _with_parts(thing: Trackable) -> list[Any]:
    """Returns an object, and its parts, which are what a layer of tf-keras lists as its weights."""
    return [thing, *(parts_of(thing) or ())]


def _width(tensor: Any) -> int:
    shape = shape_of(tensor)
    return (shape[1:] and shape[-1]) or 1


def _size(tensor: Any, axis: int) -> int:
    """Returns the number of elements from an axis on. An axis of unknown length counts as one."""
    return math.prod(1 if length is None else length for length in shape_of(tensor)[axis:])


def _is_mask(tensor: Any) -> bool:
    return dtype_name(tensor) == "bool"
