"""Writes a checkpoint and a `.keras` file of a dynamic table on two ps tasks, in mid-training.

Usage: python dynamic_sample.py samples/format-2-dynamic

That sample was written by release d8a6526. Never write one again for a format that has been
released. The table has rows that have expired, that await admission, and that have yet to be
trained. `expected.npz` has the model's predictions for `ASKED` as it was saved, and after
`train_on`, which depends on the slots and the counts. It uses public names only.
"""

import argparse
import pathlib
import shutil

import keras
import numpy as np

import psclient

ASKED = np.arange(-40, 200) * 7**20


def build_model() -> keras.Model:
    table = psclient.keras.DynamicEmbedding(
        1, 2048, admit_after=2, expire_after=4, embeddings_initializer="ones", name="users"
    )
    click = keras.layers.Dense(1, kernel_initializer="ones", name="click")
    model = keras.Sequential([keras.Input((), dtype="int64"), table, click], name="model")
    model.compile(keras.optimizers.Adagrad(0.5, initial_accumulator_value=0.01), "mse")
    return model


def train(fit, *runs: range) -> None:
    """Takes one step for each run of ids, in which every third id comes only once."""
    for run in runs:
        ids = np.array([*run, *(n for n in run if n % 3)])
        fit(ids * 7**20, ids % 5 * 1.0, batch_size=len(ids), verbose=0)


def train_on(fit) -> None:
    train(fit, range(60, 190), range(-40, 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    folder = parser.parse_args().folder
    with psclient.LocalCluster(workers=1, ps=2) as cluster, psclient.Client(cluster) as client:
        with client.strategy.scope():
            model = build_model()
        fit = psclient.keras.Trainer(model, client).fit
        train(fit, *(range(start, start + 40) for start in range(-40, 100, 20)))
        model.layers[0](np.arange(150, 170).repeat(2) * 7**20, training=True)
        client.checkpoint(folder / "live", model=model).save()
        shutil.copytree(folder / "live", folder / "saved")  # before `fit` saves there again
        model.save(folder / "model.keras")
        saved, size = model(ASKED).numpy(), model.layers[0].size()
        train_on(fit)
        np.savez(folder / "expected.npz", saved=saved, size=size, later=model(ASKED).numpy())
    shutil.rmtree(folder / "live")


if __name__ == "__main__":
    main()
