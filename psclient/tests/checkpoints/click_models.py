"""Small click models, made in the ways in which users make them."""

import keras
import numpy as np

import psclient

layers = keras.layers


def functional(rows, optimizer="adagrad", name="emb_{}", hidden=()):
    """One table for each feature in `rows`, in that order. With no `name`, Keras names them."""
    inputs = {feature: keras.Input((), dtype="int64", name=feature) for feature in rows}
    found = [
        layers.Embedding(count, 2, name=name and name.format(feature))(inputs[feature])
        for feature, count in rows.items()
    ]
    x = layers.Add()(found)
    for layer in (*(layers.Dense(width) for width in hidden), layers.Dense(1)):
        x = layer(x)
    model = keras.Model(inputs, x)
    model.compile(optimizer, "mse")
    return model


class Listed(keras.Model):
    """Keeps its tables in a list, and builds them when it is first called."""

    def __init__(self, features, name="emb_{}"):
        super().__init__()
        self.features = tuple(features)
        self.tables = [layers.Embedding(8, 2, name=name and name.format(f)) for f in features]
        self.out = layers.Dense(1)
        self.compile("adagrad", "mse")

    def call(self, ids):
        pairs = zip(self.features, self.tables, strict=True)
        return self.out(sum(table(ids[feature]) for feature, table in pairs))


def batch(*features):
    return {feature: np.arange(4) // (1 + len(feature) % 2) for feature in features}


def train(client, model, *features):
    psclient.keras.Trainer(model, client).fit(batch(*features), np.arange(4.0), verbose=0)


def state_of(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def scramble(model):
    """Gives every variable, and every slot, values that no other has."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    for variable in (*model.variables, *model.optimizer.variables):
        variable.assign(np.random.uniform(1, 1000, variable.shape).astype(variable.dtype))


def table(model, feature):
    """A feature's table and its Adagrad slot."""
    layer = model.get_layer(f"emb_{feature}")
    index = model.optimizer._get_variable_index(layer.embeddings)
    return np.stack([layer.embeddings.numpy(), model.optimizer._accumulators[index].numpy()])
