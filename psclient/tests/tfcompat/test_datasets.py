"""The insides of `tf.data` are still as `datasets` expects."""

import tensorflow as tf

from psclient.tfcompat.data import datasets


def test_an_iterators_handle_gives_the_tensors_of_the_element_layout():
    dataset = tf.data.Dataset.from_tensors({"b": tf.ragged.constant([[1], []]), "a": 2.0})
    layout, iterator = datasets.element_layout(dataset.element_spec), iter(dataset)
    assert [spec.dtype for spec in layout] == [tf.float32, tf.variant]
    first, _ = tf.raw_ops.IteratorGetNext(
        iterator=datasets.iterator_handle(iterator),
        output_types=[spec.dtype for spec in layout],
        output_shapes=[spec.shape for spec in layout],
    )
    assert first == 2.0


def test_a_dataset_and_its_function_both_become_a_concrete_function(client):
    for source in tf.data.Dataset.range(3), lambda: tf.data.Dataset.range(3):
        make, graph = datasets.dataset_function(source)
        arguments = [tf.constant(graph)] if graph else []
        assert list(make(*arguments).as_numpy_iterator()) == [0, 1, 2]
        spec = datasets.iterator_spec(client.strategy, make.structured_outputs)
        assert spec == tf.data.IteratorSpec(tf.TensorSpec([], tf.int64))
