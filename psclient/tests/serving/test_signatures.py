"""What an export takes and holds, with no cluster: ragged and sparse inputs, and rows in use."""

import gc

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from psclient.keras import DynamicEmbedding, Publisher, Trainer, table
from psclient.tests.serving.test_publisher import one_table, size_of

TAGS = tf.ragged.constant([[1, 2], [], [0, 2, 2]], tf.int64)


def tag_rows():
    layer = DynamicEmbedding(1, 100, combiner="mean")
    table(layer).set([0, 1, 2], [[30], [1], [3]])
    return layer


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_a_ragged_or_sparse_input_stays_so(tmp_path, kind):
    inputs = {
        "tags": keras.Input((None,), dtype="int64", name="tags", **{kind: True}),
        "price": keras.Input((1,), name="price"),
    }
    model = keras.Model(inputs, (layer := tag_rows())(inputs["tags"]) + inputs["price"])
    tags, price = TAGS if kind == "ragged" else TAGS.to_sparse(), tf.ones((3, 1))
    ends = ["values", "row_splits"] if kind == "ragged" else ["indices", "values", "dense_shape"]
    parts = zip(ends, tf.nest.flatten(tags, expand_composites=True), strict=True)
    components = {"price": price, **{f"tags_{end}": part for end, part in parts}}
    model.export(tmp_path / "export", verbose=False)
    publisher = Publisher(model, tmp_path / "models")
    exported, served = map(tf.saved_model.load, [tmp_path / "export", publisher.publish()])
    table(layer).set([1], [[5]])
    served.apply_changes(publisher.publish())
    for loaded, expected in (exported, [[3], [1], [13]]), (served, [[5], [1], [13]]):
        assert loaded.serve({"tags": tags, "price": price}).numpy().tolist() == expected
        (found,) = loaded.signatures["serving_default"](**components).values()
        assert found.numpy().tolist() == expected
        with pytest.raises((TypeError, ValueError)):  # in which padding would count
            loaded.serve({"tags": TAGS.to_tensor(), "price": price})


def test_a_sequential_model_and_a_given_signature_may_be_ragged(tmp_path):
    model = keras.Sequential([keras.Input((None,), dtype="int64", ragged=True), tag_rows()])
    for signature in None, [tf.RaggedTensorSpec([None, None], tf.int64)]:
        model.export(tmp_path, verbose=False, input_signature=signature)
        assert tf.saved_model.load(tmp_path).serve(TAGS).numpy().tolist() == [[2], [0], [12]]


@pytest.mark.shared_client
def test_a_subclass_is_exported_and_published_as_it_was_trained(client, tmp_path):
    class Tower(keras.Model):
        def __init__(self):
            super().__init__()
            self.tags = tag_rows()

        def call(self, inputs):
            return self.tags(inputs["tags"])

    with client.strategy.scope():
        (model := Tower()).compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors(({"tags": TAGS}, tf.ones((3, 1))))
    Trainer(model, client).fit(data, verbose=0, callbacks=[Publisher(model, tmp_path)])
    model.export(tmp_path / "export", verbose=False)
    for name in "1", "export":
        found = tf.saved_model.load(tmp_path / name).serve({"tags": TAGS[1:]})
        np.testing.assert_allclose(found, model({"tags": TAGS[1:]}))


def test_an_export_holds_the_admitted_rows_alone(tmp_path):
    layer = DynamicEmbedding(16, 2_000_000, admit_after=2)
    for ids in np.arange(30_000), np.arange(3000):
        layer(ids, training=True)
    one_table(layer).export(tmp_path, verbose=False)
    assert 3000 * 72 < size_of(tmp_path / "variables") < 3000 * 72 + 5000
    ids = np.arange(2990, 3010)
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path).serve(ids), layer(ids))


def test_a_loaded_export_can_be_saved_again(tmp_path):
    layer = tag_rows()
    publisher = Publisher(one_table(layer), tmp_path / "models")
    (outer := tf.Module()).inner = tf.saved_model.load(publisher.publish())
    table(layer).set([7], [[4]])
    outer.inner.apply_changes(publisher.publish())
    outer.serve = tf.function(
        lambda ids: 2 * outer.inner.serve(ids), [tf.TensorSpec([None], "int64")]
    )
    tf.saved_model.save(outer, tmp_path / "outer")
    again = tf.saved_model.load(tmp_path / "outer")
    assert again.serve([7, 1, 5])[:, 0].numpy().tolist() == [8, 2, 0]


def test_a_loaded_model_frees_its_hash_table(tmp_path):
    table(layer := DynamicEmbedding(1, 1_500_000)).set(ids := np.arange(1_500_000), ids[:, None])
    one_table(layer).export(tmp_path, verbose=False)
    sizes = []
    for _ in range(7):
        loaded = tf.saved_model.load(tmp_path)
        gc.collect()  # as the manual says
        assert loaded.serve([7]) == 7
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 120e6  # each has 50 MB
