"""Vocabularies, bins, hashing and statistics are saved, and rows follow their tokens."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.checkpoints.click_models import scramble
from psclient.tests.models import partitioner
from psclient.variables import entries

layers = keras.layers
WORDS = tf.constant(["a", "b", "c", "never seen"])
PRICES = tf.constant([[1.0], [20.0], [300.0], [4000.0]])
pytestmark = pytest.mark.shared_client


def lookup_of(words, library=keras, **options):
    """A lookup whose tokens are in the order in which `words` has them."""
    lookup = library.layers.StringLookup(**options)
    lookup.adapt(np.array([word for n, word in enumerate(words) for _ in range(len(words) - n)]))
    return lookup


def shop(words, prices, library=keras, salt=None):
    word, price = library.Input((), dtype="string", name="word"), library.Input((1,), name="price")
    own = library.layers
    scale, bins = own.Normalization(), own.Discretization(num_bins=3)
    scale.adapt(prices.numpy()), bins.adapt(prices.numpy())
    features = [
        own.Embedding(5, 2)(lookup_of(words, library)(word)),
        own.Embedding(7, 2)(own.Hashing(7, salt=salt)(word)),
        own.Flatten()(own.Embedding(3, 2)(bins(price))),
        scale(price),
        own.Normalization(mean=np.max(prices), variance=4e6)(price),
    ]
    return library.Model([word, price], own.Dense(1)(own.Concatenate()(features)))


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_restored_model_predicts_what_the_saved_one_did(client, tmp_path, library):
    library = pytest.importorskip(library)
    with client.strategy.scope():
        first, second = shop("abc", PRICES, library), shop("dcba", PRICES / 9, library)
    client.checkpoint(tmp_path, model=first).save()
    assert client.checkpoint(tmp_path, model=second).restore()
    expected = first([WORDS, PRICES])
    np.testing.assert_allclose(second([WORDS, PRICES]), expected, 1e-6)
    on_a_worker = client.schedule(tf.function(lambda: second([WORDS, PRICES]), autograph=False))
    np.testing.assert_allclose(on_a_worker.fetch(), expected, 1e-5)


def test_a_function_that_was_traced_before_the_restore_uses_what_was_loaded(client, tmp_path):
    with client.strategy.scope():
        first, second = shop("abc", PRICES), shop("cba", PRICES / 9)
    trainer, inner = psclient.keras.Trainer(second, client), tf.function(lambda x: second(x))
    outer = tf.function(lambda: inner([WORDS, PRICES]))
    data = psclient.ShardedDataset.from_arrays(((WORDS.numpy(), PRICES.numpy()),), 4)

    def predictions():
        found = trainer.predict(data, verbose=0), client.schedule(outer).fetch()
        return *found, client.run_epoch(whole_batch, data).total

    def whole_batch(batch):
        return second(list(batch[0]))

    predictions()
    client.checkpoint(tmp_path, model=first).save()
    client.checkpoint(tmp_path, model=second).restore()
    for found in predictions():
        np.testing.assert_allclose(found, first([WORDS, PRICES]), 1e-5)


def test_layers_that_were_never_adapted_get_what_was_saved(client, tmp_path):
    def make():
        space = keras.utils.FeatureSpace(
            {"word": "string_categorical", "price": "float_discretized"}, num_discretization_bins=3
        )
        words, ids = layers.TextVectorization(output_mode="tf_idf"), layers.IntegerLookup()
        return {"space": space, "words": words, "ids": ids, "bytes": layers.StringLookup()}

    first, second, third = make(), make(), make()
    rows = {"word": WORDS, "price": PRICES[:, 0]}
    given = {"space": rows, "words": ["a a b", "c"], "ids": [5, 2**40], "bytes": [b"\xff", b"a\0"]}
    first["space"].adapt(tf.data.Dataset.from_tensor_slices(rows))
    for name in "words", "ids", "bytes":
        given[name] = tf.constant(given[name])
        first[name].adapt(tf.data.Dataset.from_tensors(given[name]))
    client.checkpoint(tmp_path, **first).save()
    assert client.checkpoint(tmp_path, **second).restore()
    client.warm_start(tmp_path, **third)
    for name, inputs in given.items():
        for loaded in second, third:
            np.testing.assert_equal(loaded[name](inputs).numpy(), first[name](inputs).numpy())


def test_other_settings_are_refused_and_change_nothing(client, tmp_path):
    with client.strategy.scope():
        first, salted = shop("abc", PRICES), shop("cba", PRICES, salt=5)
    client.checkpoint(tmp_path, model=first).save()
    before = salted([WORDS, PRICES]).numpy()
    with pytest.raises(ValueError, match=r"model/hashing\(word\) with other settings: salt was"):
        client.checkpoint(tmp_path, model=salted).restore()
    with pytest.raises(ValueError, match="row of another, since in .* salt was None"):
        client.warm_start(tmp_path, model=salted)
    np.testing.assert_equal(salted([WORDS, PRICES]).numpy(), before)


def table_for(lookup, kind="fixed", **options):
    if kind == "dynamic":
        return psclient.keras.DynamicEmbedding(2, 4096, **options)
    return layers.Embedding(9 if kind == "roomy" else lookup.vocabulary_size(), 2, **options)


def compiled(model):
    model.compile(keras.optimizers.Adagrad(initial_accumulator_value=0.5), "mse")
    return model


@pytest.mark.parametrize("words", ["dcba", "ca", "cda"], ids=["more", "fewer", "as many"])
@pytest.mark.parametrize("kind", ["fixed", "roomy"])
def test_each_token_keeps_its_row_and_its_slot_and_a_new_one_starts_fresh(
    connect, cluster, tmp_path, monkeypatch, words, kind
):
    def make(words, mask):
        lookup = lookup_of(words, mask_token=mask)
        stack = [lookup, layers.Reshape((1,)), table_for(lookup, kind)]
        return compiled(keras.Sequential([keras.Input((), dtype="string"), *stack]))

    def state(model):
        """Each token's row and slot."""
        tokens = [*"abcd?"]
        rows = model.layers[0](tf.constant(tokens)).numpy()
        slots = model.optimizer._accumulators if model.optimizer.built else ()
        arrays = [variable.numpy()[rows] for variable in (model.weights[0], *slots)]
        return dict(zip(tokens, np.stack(arrays, 1).tolist(), strict=True))

    monkeypatch.setattr(entries, "RANGE_BYTES", 8)
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        monday, tuesday = make("abc", None), make(words, "" if words == "dcba" else None)
        scramble(monday)
    client.checkpoint(tmp_path, model=monday).save()
    fresh = state(tuesday)["d"]
    report = client.warm_start(tmp_path, model=tuesday)
    now, before = state(tuesday), state(monday)
    for token in {*words, "?"} - {"d"}:
        assert now[token] == before[token]
    assert "d" not in words or now["d"] == [*fresh, [0.5, 0.5]]
    assert "ids keep their rows" in report.loaded["model/embedding/embeddings"]


def test_a_dynamic_table_after_a_lookup_follows_its_tokens(client, tmp_path):
    def make(words):
        stack = [lookup := lookup_of(words), table_for(lookup, "dynamic")]
        return keras.Sequential([keras.Input((), dtype="string"), *stack])

    with client.strategy.scope():
        monday, tuesday = make("abc"), make("dca")
    rows = monday(WORDS, training=True).numpy()
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_equal(tuesday(WORDS).numpy(), rows[[0, 3, 2, 3]])
    assert not tuesday(tf.constant(["d"])).numpy().any() and tuesday.layers[1].size() == 3


def test_one_hot_columns_and_words_of_a_text_follow_their_tokens(client, tmp_path):
    def make(words):
        word, text = keras.Input((1,), dtype="string", name="word"), layers.TextVectorization()
        text.set_vocabulary(list(words))
        lookup = lookup_of(words)
        features = [
            lookup_of(words, output_mode="multi_hot")(word),
            layers.CategoryEncoding(lookup.vocabulary_size())(lookup(word)),
            layers.GlobalAveragePooling1D()(table_for(text, mask_zero=True)(text(word))),
        ]
        return keras.Model(word, layers.Dense(3)(layers.Concatenate()(features)))

    with client.strategy.scope():
        monday, tuesday = make("abc"), make("dcba")
    client.checkpoint(tmp_path, model=monday).save()
    client.warm_start(tmp_path, model=tuesday)
    np.testing.assert_allclose(tuesday(WORDS[:, None]), monday(WORDS[:, None]), 1e-5, 1e-6)


class Towers(keras.Model):
    """Has no graph that shows which lookup feeds which table."""

    def __init__(self, keyed, **words):
        super().__init__()
        self.lookups = {name: lookup_of(tokens) for name, tokens in words.items()}
        self.keys = {name: name if keyed else f"t{n}" for n, name in enumerate(words)}
        self.tables = {self.keys[name]: table_for(each) for name, each in self.lookups.items()}
        for table in self.tables.values():
            table.build()
        self.built = True

    def call(self, words):
        return [self.tables[self.keys[name]](each(words)) for name, each in self.lookups.items()]


@pytest.mark.parametrize(
    ("keyed", "user", "ad"), [(True, "cba", "bca"), (False, "dcba", "edbca"), (False, "cba", "bca")]
)
def test_in_a_subclass_sizes_or_names_tell_the_table_or_else_it_is_refused(
    client, tmp_path, keyed, user, ad
):
    with client.strategy.scope():
        monday, tuesday = Towers(keyed, user="abc", ad="abc"), Towers(keyed, user=user, ad=ad)
    client.checkpoint(tmp_path, model=monday).save()
    if keyed or len(user) != len(ad):
        client.warm_start(tmp_path, model=tuesday)
        np.testing.assert_equal(np.array(tuesday(WORDS)), np.array(monday(WORDS)))
    else:
        with pytest.raises(ValueError, match="model/lookups/.* which weights read them"):
            client.warm_start(tmp_path, model=tuesday)


def test_a_lookup_that_the_data_applies_may_be_saved_beside_the_model(client, tmp_path):
    def make(words):
        lookup = lookup_of(words)
        model = keras.Sequential([keras.Input((), dtype="int64"), table_for(lookup)])
        return {"lookup": lookup, "model": model}

    with client.strategy.scope():
        monday, tuesday = make("abc"), make("dcba")
    client.checkpoint(tmp_path, **monday).save()
    client.warm_start(tmp_path, **tuesday)
    np.testing.assert_equal(
        *(day["model"](day["lookup"](WORDS)).numpy() for day in (monday, tuesday))
    )


class Scorer(keras.Model):
    """Gives the ids of one encoder to some layers, which it holds under the names given."""

    def __init__(self, encoder, key="user_lookup", **readers):
        super().__init__()
        self.keys = key, *readers
        for name, layer in {key: encoder, **readers}.items():
            setattr(self, name, layer)
        self(WORDS)

    def call(self, words):
        encoder, *readers = (getattr(self, key) for key in self.keys)
        return keras.ops.concatenate([reader(encoder(words)) for reader in readers], -1)


def warm_started(client, directory, make, words):
    with client.strategy.scope():
        monday, tuesday = make("abc"), make(words)
    client.checkpoint(directory, model=monday).save()
    client.warm_start(directory, model=tuesday)
    return monday, tuesday


@pytest.mark.parametrize(
    ("words", "other", "follows"),
    [("dcba", "bias", True), ("cba", "user_bias", True), ("cba", "bias", False)],
)
def test_a_second_table_of_a_lookup_in_a_subclass_is_never_loaded_by_number(
    client, tmp_path, words, other, follows
):
    def make(words):
        lookup = lookup_of(words)
        return Scorer(lookup, user_table=table_for(lookup), **{other: table_for(lookup)})

    if follows:
        monday, tuesday = warm_started(client, tmp_path, make, words)
        np.testing.assert_equal(tuesday(WORDS).numpy(), monday(WORDS).numpy())
    else:
        with pytest.raises(ValueError, match="which weights read them"):
            warm_started(client, tmp_path, make, words)


def test_a_lookup_that_has_been_renamed_is_known_by_its_table(client, tmp_path):
    def make(words):
        return Scorer(lookup := lookup_of(words), f"from_{words}", table=table_for(lookup))

    monday, tuesday = warm_started(client, tmp_path, make, "dcba")
    np.testing.assert_equal(tuesday(WORDS).numpy(), monday(WORDS).numpy())


def test_one_hot_ids_in_a_subclass_are_refused(client, tmp_path):
    def make(words):
        wide = keras.Sequential([layers.CategoryEncoding(4, "one_hot"), layers.Dense(1)])
        return Scorer(lookup_of(words), wide=wide)

    with pytest.raises(ValueError, match="model/user_lookup .* which weights read them"):
        warm_started(client, tmp_path, make, "cba")


def test_in_a_subclass_other_hashing_is_refused_until_the_table_is_renamed(client, tmp_path):
    def make(bins, name):
        tables = {name: layers.Embedding(bins, 2), "kept": layers.Embedding(99, 2)}
        return Scorer(layers.Hashing(bins), **tables)

    with client.strategy.scope():
        monday, tuesday, renamed = make(5, "users"), make(9, "users"), make(9, "people")
    client.checkpoint(tmp_path, model=monday).save()
    with pytest.raises(ValueError, match="num_bins was 5, and is now 9"):
        client.warm_start(tmp_path, model=tuesday)
    assert client.warm_start(tmp_path, model=renamed).not_found == ["model/people/embeddings"]


def test_a_feature_space_in_a_functional_model_follows_its_tokens(client, tmp_path):
    def make(words):
        space = keras.utils.FeatureSpace({"price": "float", "word": "string_categorical"})
        tokens = [word for n, word in enumerate(words) for _ in range(len(words) - n)]
        space.adapt(tf.data.Dataset.from_tensors({"word": tokens, "price": [1.0] * len(tokens)}))
        return keras.Model(space.get_inputs(), layers.Dense(2)(space.get_encoded_features()))

    monday, tuesday = warm_started(client, tmp_path, make, "dcba")
    given = {"word": WORDS[:, None], "price": PRICES}
    np.testing.assert_allclose(tuesday(given), monday(given), 1e-6)


def test_ids_may_also_serve_to_mask_their_own_rows(client, tmp_path):
    def make(words):
        word, lookup = keras.Input((1,), dtype="string"), lookup_of(words, mask_token="")
        weights = keras.ops.cast(keras.ops.sign(ids := lookup(word)), "float32")
        rows = table_for(lookup)(ids) * keras.ops.expand_dims(weights, -1)
        return keras.Model(word, layers.Dense(2)(keras.ops.sum(rows, 1)))

    monday, tuesday = warm_started(client, tmp_path, make, "dcba")
    np.testing.assert_allclose(tuesday(WORDS[:, None]), monday(WORDS[:, None]), 1e-6)


def test_an_output_for_each_token_follows_it_or_is_refused(client, tmp_path):
    def make(words):
        stack = [lookup := lookup_of(words), table_for(lookup)]
        head = layers.Dense(lookup.vocabulary_size(), bias_initializer="normal", name="next")
        return keras.Sequential([keras.Input((), dtype="string"), *stack, head])

    scores = [
        tf.gather(model(WORDS), model.layers[0](WORDS), axis=1)
        for model in warm_started(client, tmp_path / "more", make, "dcba")
    ]
    np.testing.assert_allclose(*scores, 1e-6)
    with pytest.raises(ValueError, match="model/next/.* as many outputs as"):
        warm_started(client, tmp_path / "as many", make, "cba")


ENCODERS = {
    "hashing": (lambda x, n: layers.Hashing(n)(x), "num_bins was 5, and is now 6"),
    "crossing": (lambda x, n: layers.HashedCrossing(n)((x, x)), "num_bins was 5"),
    "remainder": (lambda x, n: x % n, "modulo"),
    "shifted": (lambda x, n: layers.IntegerLookup(vocabulary=[n, 1])(x) + 1, "do not go straight"),
    "other kind": (
        lambda x, n: (layers.Hashing(n) if n == 5 else layers.IntegerLookup(vocabulary=[1]))(x),
        "was by hashing, and is now by vocabulary",
    ),
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_ids_that_cannot_be_followed_are_refused_until_the_table_is_renamed(
    client, tmp_path, encoder
):
    def make(rows, name):
        ids = keras.Input((), dtype="int64")
        found = layers.Embedding(rows, 2, name=name)(ENCODERS[encoder][0](ids, rows))
        return keras.Model(ids, layers.Dense(1, name="out")(found))

    with client.strategy.scope():
        monday, tuesday, renamed = make(5, "users"), make(6, "users"), make(6, "people")
    client.checkpoint(tmp_path, model=monday).save()
    with pytest.raises(ValueError, match=f"model/users/embeddings .*{ENCODERS[encoder][1]}"):
        client.warm_start(tmp_path, model=tuesday)
    assert client.warm_start(tmp_path, model=renamed).not_found == ["model/people/embeddings"]


def test_a_warm_start_keeps_adapted_bins_and_statistics_and_maps_other_bins(client, tmp_path):
    def binned(boundaries):
        stack = [layers.Discretization(boundaries), layers.Embedding(len(boundaries) + 1, 2)]
        return keras.Sequential([keras.Input((1,)), *stack])

    with client.strategy.scope():
        monday = {"model": shop("abc", PRICES), "binned": binned([10.0, 1000.0])}
        tuesday = {"model": shop("cba", PRICES), "binned": binned([10, 100, 1000])}
    for layer in tuesday["model"].layers:
        if isinstance(layer, layers.Discretization) or hasattr(layer, "adapt_mean"):
            layer.adapt(PRICES.numpy() / 9)
    client.checkpoint(tmp_path, **monday).save()
    client.warm_start(tmp_path, **tuesday)
    for name, inputs in ("model", [WORDS, PRICES]), ("binned", PRICES):
        np.testing.assert_allclose(tuesday[name](inputs), monday[name](inputs), 1e-6)
