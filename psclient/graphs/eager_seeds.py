"""Gives each worker its own numbers from the seeded ops that Python code runs there one by one.

That code is a plain callable, or the function that builds a per-worker resource.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from psclient.graphs.dataset_seeds import Draw, combined, reseed_graph, reseeded
from psclient.kinds import ConcreteFunction
from psclient.tfcompat import eager
from psclient.tfcompat.data import datasets
from psclient.tfcompat.eager_seeds import SeedChanges, seeds_changed_by


@contextlib.contextmanager
def own_numbers(stream: int) -> Iterator[None]:
    """Has this thread's eager ops, functions and iterators draw the numbers of `stream`.

    Stream 0 keeps the seeds, even within the block of another stream.
    """
    draw = Draw(0, 0, stream)
    copies: dict[Any, Any] = {}  # so that the numbers of a function go on from call to call

    def call(concrete: ConcreteFunction, inputs: list[tf.Tensor]) -> Any:
        if concrete not in copies:
            copy = reseeded(concrete, exact=False)
            copies[concrete] = copy and copy.for_draw(draw)
        return copies[concrete](inputs) if copies[concrete] else NotImplemented

    def reseed(dataset: tf.data.Dataset) -> tf.data.Dataset:
        if not datasets.is_seeded_and_whole(dataset):
            return dataset
        graph = tf.compat.v1.GraphDef.FromString(datasets.serialize(dataset))
        if not reseed_graph(graph, draw):
            return dataset
        return datasets.with_graph(dataset, graph.SerializeToString())

    changes = SeedChanges(lambda seed, seed2: (stream, combined(seed, seed2)), reseed)
    with (
        seeds_changed_by(changes if stream else None),
        eager.function_calls_sent_to(call if stream else None),
    ):
        yield
