"""Writes a tiny checkpoint with preprocessing layers, and the backup of an interrupted fit.

Usage: python layered_sample.py samples/format-2-layers

The sample in the repository was written by release d8a6526, which kept no vocabularies, and whose
`BackupAndRestore` left Keras's own files. Never write it again. The folder gets "saved", "backup"
and `expected.npz`, which has the model's predictions for `INPUTS` and its optimizer's step count
after the first of two epochs. It uses public names only, so it runs on any release.
"""

import argparse
import contextlib
import pathlib

import keras
import numpy as np

import psclient

IDS = np.arange(24)
INPUTS = {"a": IDS % 4, "b": IDS % 3, "word": IDS % 5, "user": IDS, "price": IDS[:, None] * 10.0}


def build_model(tables: tuple[int, int] = (7, 12), bins: int = 6, words: int = 5) -> keras.Model:
    """Returns a compiled model, with two tables whose chosen names look automatic."""
    layers = keras.layers
    x = {name: keras.Input((), dtype="int64", name=name) for name in ("a", "b", "word", "user")}
    x["price"] = keras.Input((1,), name="price")
    lookup, scale = layers.IntegerLookup(name="words"), layers.Normalization(name="scale")
    lookup.adapt(np.arange(words))
    inputs = {7: x["a"] % 4, 12: x["b"] % 4}
    rows = {n: layers.Embedding(4, 2, name=f"embedding_{n}") for n in tables}
    features = [
        layers.Add()([rows[n](inputs[n] + 0 * x["user"]) for n in tables]),
        layers.Embedding(lookup.vocabulary_size(), 2, name="word_table")(lookup(x["word"])),
        layers.Embedding(bins, 2, name="hashed")(layers.Hashing(bins)(x["user"])),
        psclient.keras.DynamicEmbedding(2, 64, name="users")(x["user"]),
        scale(x["price"]),
    ]
    model = keras.Model(x, layers.Dense(1, name="click")(layers.Concatenate()(features)))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 20)), "mse")
    return model


def dataset() -> psclient.ShardedDataset:
    return psclient.ShardedDataset.from_arrays((INPUTS, IDS % 2 * 1.0), 4, shard_size=12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    folder = parser.parse_args().folder
    with psclient.LocalCluster(workers=1, ps=1) as cluster, psclient.Client(cluster) as client:
        with client.strategy.scope():
            model = build_model()
        model.get_layer("scale").adapt(INPUTS["price"])
        callbacks = [
            keras.callbacks.BackupAndRestore(str(folder / "backup")),
            keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch)),
        ]
        with contextlib.suppress(ZeroDivisionError):
            trainer = psclient.keras.Trainer(model, client)
            trainer.fit(dataset(), steps_per_epoch=4, epochs=2, callbacks=callbacks, verbose=0)
        client.checkpoint(folder / "saved", model=model).save()
        steps = model.optimizer.iterations.numpy()
        np.savez(folder / "expected.npz", predictions=model(INPUTS).numpy(), steps=steps)


if __name__ == "__main__":
    main()
