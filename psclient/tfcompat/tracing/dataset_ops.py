"""What the ops of `tf.data` do, by their names. See `test_dataset_ops_are_known_by_name`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorflow.core.framework import dataset_options_pb2
from tensorflow.python.framework import op_def_registry

# These choose elements by their place in the order.
CUTS = frozenset({"ShardDataset", "SkipDataset", "TakeDataset"})
# These give one element for each that they take, in order, whatever their function returns.
MAPS = frozenset({"MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2", "MapAndBatchDataset"})
# Each parallel op's twin, which calls its function in turn, and how many last inputs that lacks.
_SEQUENTIAL_TWINS = {
    "ParallelMapDataset": ("MapDataset", 1),
    "ParallelMapDatasetV2": ("MapDataset", 1),
    "ParallelInterleaveDatasetV4": ("InterleaveDataset", 3),
}


def is_dataset_op(kind: str) -> bool:
    return "Dataset" in kind and not kind.startswith("_")  # which would be a function


def spreads_elements(kind: str) -> bool:
    """Returns whether ops of this kind make several elements from the rows of one."""
    return any(word in kind for word in ("Unbatch", "Rebatch", "FlatMap", "Interleave"))


def seed_inputs(node: Any) -> Sequence[int]:
    """Returns the indexes of the two seeds of a `NodeDef` that shuffles or samples, or none."""
    names = _input_names(node.op)
    return (names.index("seed"), names.index("seed2")) if "seed2" in names else ()


def repeat_count_input(node: Any) -> int | None:
    """Returns the index of the input that says how often a `NodeDef` repeats its data, if any."""
    return _input_names(node.op).index("count") if "RepeatDataset" in node.op else None


def _input_names(kind: str) -> list[str]:
    definition = op_def_registry.get(kind) if is_dataset_op(kind) else None
    return [argument.name for argument in definition.input_arg] if definition else []


def forget_seed_generators(nodes: Sequence[Any]) -> None:
    """Has each shuffle of a serialized dataset use its seeds, and not its original's generator."""
    by_name = {node.name: node for node in nodes}
    for node in nodes:
        if seed_inputs(node) and "seed_generator" in (names := _input_names(node.op)):
            generator = by_name[node.input[names.index("seed_generator")]]
            generator.op = "DummySeedGenerator"
            generator.ClearField("attr")


def run_in_turn(node: Any) -> None:
    """Changes a `NodeDef` that runs its function many times at once, so that it no longer does."""
    if "parallel_iterations" in node.attr:
        node.attr["parallel_iterations"].i = 1
    elif node.op in _SEQUENTIAL_TWINS:
        node.op, extra = _SEQUENTIAL_TWINS[node.op]
        end = sum(not name.startswith("^") for name in node.input)
        del node.input[end - extra : end]
        known = {attribute.name for attribute in op_def_registry.get(node.op).attr}
        for name in [name for name in node.attr if name not in known and name[0] != "_"]:
            del node.attr[name]


def allow_attributes(definition: Any) -> None:
    """Hides a `FunctionDef` from the pass of `tf.data` that refuses one with attributes."""
    if "_tf_data_function" in definition.attr:
        del definition.attr["_tf_data_function"]


def allows_any_order(node: Any) -> bool:
    """Returns whether a `NodeDef` lets a dataset give its elements as they become ready."""
    if node.op == "OptionsDataset":
        options = dataset_options_pb2.Options.FromString(node.attr["serialized_options"].s)
        return options.HasField("deterministic") and not options.deterministic
    return "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
