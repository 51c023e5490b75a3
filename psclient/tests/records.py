"""Numbered records in shards, and a step that counts how often it has seen each."""

import itertools
import math

import numpy as np
import tensorflow as tf

import psclient

BATCH = 4


def spans(sizes, **order):
    """The numbers from 0, in shards of these sizes."""
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return psclient.ShardedDataset(edges, lambda s: tf.data.Dataset.range(*s).batch(BATCH), **order)


class Census:
    def __init__(self, client, records):
        with client.strategy.scope():
            self.seen = tf.Variable(tf.zeros([records], tf.int32))

    def step(self, batch):
        self.seen.scatter_nd_add(batch[:, None], tf.ones_like(batch, tf.int32))
        return {
            "records": tf.size(batch),
            "sums": (tf.reduce_sum(batch), [tf.reduce_sum(batch**2)]),
        }

    def check(self, result, sizes):
        """Asserts that `result` is exact, and that no record was missed."""
        numbers = np.arange(sum(sizes))
        assert result.batches == sum(math.ceil(size / BATCH) for size in sizes)
        expected = {"records": len(numbers), "sums": (numbers.sum(), [(numbers**2).sum()])}
        assert result.total == expected
        assert self.seen.numpy().min() >= 1
