"""How many elements a step is known to take from each of its iterators."""

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow
from psclient.graphs.iterator_reads import IteratorReads

ITERATOR = tf.data.IteratorSpec(tf.TensorSpec([], tf.int64))


def reads_of(step):
    return IteratorReads(Dataflow.of(tf.function(step).get_concrete_function(ITERATOR, ITERATOR)))


def test_the_reads_of_a_step_are_counted():
    def plain(one, other):
        return next(one), next(one), other.get_next_as_optional()

    def nested(one, other):
        for _ in tf.range(next(one)):
            if next(other) > 0:
                next(one)

    assert reads_of(plain).all_counted and reads_of(plain).counts(3, []) == {0: 6, 1: 3}
    reads = reads_of(nested)
    assert not reads.all_counted and len(reads.loop_counters) == 1
    assert reads.counts(3, [50]) == {0: 3, 1: 50}
