"""The state of Keras's preprocessing layers that is in no variable, in Keras 3 and tf-keras.

Covered by `tests/checkpoints/test_preprocessing.py`.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.kinds import Layer, Trackable
from psclient.tfcompat.keras.state import built_in_kinds

VOCABULARY, BINS, HASHING, SCALE = "vocabulary", "bins", "hashing", "scale"

_KINDS = {
    "IndexLookup": VOCABULARY,
    "Discretization": BINS,
    "Hashing": HASHING,
    "HashedCrossing": HASHING,
    "Normalization": SCALE,
}
_SETTINGS = {
    VOCABULARY: ("mask_token", "num_oov_indices", "oov_method", "salt", "output_mode", "invert"),
    BINS: ("output_mode",),
    HASHING: ("num_bins", "salt", "mask_value"),
    SCALE: (),
}
_tokens: weakref.WeakKeyDictionary[Any, np.ndarray] = weakref.WeakKeyDictionary()  # by table


class Encoding(NamedTuple):
    """How a preprocessing layer turns its inputs into ids or numbers.

    Attributes:
        kind: One of this module's constants.
        settings: The arguments of the layer that decide its outputs, as JSON values.
        values: Its tokens or its boundaries in order, or the mean and variance that it was given.
            It is `None` for hashing, and for a layer that has yet to be adapted.
        weights: The inverse document frequencies of a vocabulary, if it has any.
    """

    kind: str
    settings: dict[str, Any]
    values: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def first_id(self) -> int:
        """The id of a vocabulary's first token. The mask and the unknown tokens come before it."""
        return self.has_mask + self.settings["num_oov_indices"]

    @property
    def has_mask(self) -> bool:
        return self.settings["mask_token"] is not None and self.settings["output_mode"] == "int"

    @property
    def size(self) -> int:
        """How many ids there are, or 0 if that is not known yet."""
        if self.kind == HASHING:
            return self.settings["num_bins"]
        if self.values is None:
            return 0
        return len(self.values) + (self.first_id if self.kind == VOCABULARY else 1)

    def changed_settings(self, earlier: Encoding) -> str:
        """Describes the settings that differ from those of `earlier`, or returns "" if none do."""
        if self.kind != earlier.kind:
            return f"it was by {earlier.kind}, and is now by {self.kind}"
        return ", ".join(
            f"{name} was {earlier.settings[name]!r}, and is now {now!r}"
            for name, now in self.settings.items()
            if earlier.settings.get(name, now) != now
        )

    def has_values_of(self, other: Encoding) -> bool:
        pairs = (self.values, other.values), (self.weights, other.weights)
        return all(a is b or np.array_equal(a, b) for a, b in pairs)  # type: ignore[arg-type]


def kind_of(thing: Trackable) -> str | None:
    """Returns the kind of a layer's encoding, or `None` if it is not such a layer."""
    return next((_KINDS[name] for name in built_in_kinds(thing) if name in _KINDS), None)


def encoder_in(operation: Any) -> Any:
    """Returns the layer that makes the ids which an operation gives out, or else `None`."""
    layer = getattr(operation, "_lookup_layer", operation)  # as `TextVectorization` has
    gives_ids = kind_of(layer) in (VOCABULARY, BINS, HASHING) and not getattr(layer, "invert", 0)
    return layer if gives_ids else None


def is_adapted(layer: Layer) -> bool:
    """Returns whether a layer gets its tokens or boundaries from data, and not as an argument."""
    if kind_of(layer) == BINS:
        return layer.num_bins is not None
    return kind_of(layer) == VOCABULARY and not layer._has_input_vocabulary


def encoding_of(layer: Layer) -> Encoding | None:
    """Returns what a preprocessing layer keeps outside variables, and `None` for anything else."""
    if not (kind := kind_of(layer)):
        return None
    names = [name for name in _SETTINGS[kind] if hasattr(layer, name)]
    encoding = Encoding(kind, {name: np.asarray(getattr(layer, name)).tolist() for name in names})
    for name, setting in encoding.settings.items():
        if isinstance(setting, bytes):
            encoding.settings[name] = setting.decode(errors="backslashreplace")
    if kind == VOCABULARY:
        weights = getattr(layer, "idf_weights_const", None)
        return encoding._replace(
            values=_tokens_of(layer), weights=None if weights is None else weights.numpy()
        )
    if kind == BINS and layer.bin_boundaries is not None:
        return encoding._replace(values=np.array(layer.bin_boundaries, np.float64))
    if kind == SCALE:
        if layer.input_mean is None:
            return None  # its statistics are variables
        given = np.broadcast_arrays(layer.input_mean, layer.input_variance)
        return encoding._replace(values=np.array(given, np.float64))
    return encoding


def set_encoding(layer: Layer, encoding: Encoding) -> None:
    """Gives a layer the values of an encoding of its kind."""
    values = encoding.values
    assert values is not None
    if encoding.kind == BINS:
        layer.bin_boundaries = values.tolist()
    elif encoding.kind == SCALE:
        layer.input_mean, layer.input_variance = values.tolist()
        if layer.built:
            type(layer).build(layer, layer._build_input_shape)
    else:
        # `set_vocabulary` would decode the tokens, and refuse a size that is not the present one.
        layer.lookup_table = layer._lookup_table_from_tokens(tf.constant(values))
        layer._frozen_vocab_size = encoding.size
        if layer.input_vocabulary is not None:  # which a `.keras` file holds
            layer.input_vocabulary = layer.get_vocabulary()
        if encoding.weights is not None:
            layer.idf_weights = tf.Variable(encoding.weights, trainable=False)
            layer.idf_weights_const = layer.idf_weights.value()


def use_statistics(layer: Layer) -> bool:
    """Has a `Normalization` use what its variables hold now, as constants of the current device.

    Returns whether those differ from the constants that it had, or are on another device.
    """
    if kind_of(layer) != SCALE or layer.input_mean is not None or not layer.built:
        return False
    before = [layer.mean, layer.variance]
    layer.finalize_state()
    return not all(
        hasattr(old, "numpy") and old.device == new.device and np.array_equal(old, new)
        for old, new in zip(before, [layer.mean, layer.variance], strict=True)
    )


def note_adapted(layer: Layer) -> None:
    """Lets a `FeatureSpace` be used once each of its layers has its values."""
    if "FeatureSpace" in built_in_kinds(layer) and not layer._is_adapted:
        inner = [encoding_of(each) for each in layer._flatten_layers() if is_adapted(each)]
        layer._is_adapted = all(each and each.values is not None for each in inner)


def constants_of(layer: Layer) -> list[Any]:
    """Returns the tensors of a preprocessing layer that a trace captures."""
    found = [vars(layer).get(name) for name in ("mean", "variance", "idf_weights_const")]
    handle = getattr(getattr(layer, "lookup_table", None), "_resource_handle_value", None)
    return [tensor for tensor in (*found, handle) if tensor is not None]


def _tokens_of(layer: Layer) -> np.ndarray | None:
    """Returns a lookup's tokens in the order of their ids. A layer never changes a table."""
    table = layer.lookup_table
    if table not in _tokens:
        if not table.size():
            return None
        keys, values = (tensor.numpy() for tensor in table.export())
        tokens, ids = (values, keys) if layer.invert else (keys, values)
        _tokens[table] = tokens[np.argsort(ids)]
    return _tokens[table]
