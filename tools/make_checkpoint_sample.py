"""Writes a tiny checkpoint of a Keras model in mid-epoch, which later releases must open.

Usage: python tools/make_checkpoint_sample.py psclient/tests/checkpoints/samples/format-2-keras

Run it once for each new checkpoint format, and never again for a format that has been released.
The folder gets one checkpoint, saved after five batches, and `expected.npz`. That holds the values
that the live model had then: "weight_N" in the order of `model.weights`, and "optimizer_N" in the
order of `model.optimizer.variables`. It uses public names only, so it runs on any release.
"""

import argparse
import json
import pathlib
import shutil
import tempfile

import keras
import numpy as np
import tensorflow as tf

import psclient

BATCHES = 5


def build_model() -> keras.Model:
    """Returns a compiled model with two tables, of which "emb_ad" is large enough to be split."""
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("ad", "user")}
    ad = keras.layers.Embedding(12, 2, name="emb_ad")(inputs["ad"])
    user = keras.layers.Embedding(4, 2, name="emb_user")(inputs["user"])
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()([ad, user])))
    model.compile("adam", "mse")
    return model


def train(directory: pathlib.Path) -> dict[str, np.ndarray]:
    """Trains for one epoch, keeps every checkpoint, and returns the values after `BATCHES`."""
    expected: dict[str, np.ndarray] = {}

    class RecordingDataset(psclient.ShardedDataset):
        """Reads the model during a save, which is the only time at which no step is running."""

        def serialize(self) -> str:
            position = super().serialize()
            if json.loads(position)["batches"] == BATCHES:
                groups = {"weight": model.weights, "optimizer": model.optimizer.variables}
                for kind, variables in groups.items():
                    expected.update({f"{kind}_{n}": v.numpy() for n, v in enumerate(variables)})
            return position

    keras.utils.set_random_seed(0)
    partitioner = tf.distribute.experimental.partitioners.MaxSizePartitioner(64)
    with (
        psclient.LocalCluster(workers=1, ps=2) as cluster,
        psclient.Client(cluster, variable_partitioner=partitioner) as client,
    ):
        with client.strategy.scope():
            model = build_model()
        features = {"ad": np.arange(48) % 12, "user": np.arange(48) % 4}
        data = RecordingDataset.from_arrays((features, np.ones(48, "float32")), 4, shard_size=12)
        client.checkpoint(directory, every=BATCHES, keep=None, model=model, data=data)
        psclient.keras.Trainer(model, client).fit(data, verbose=0)
    return expected


def batches_in(checkpoint: str) -> int:
    """Returns how many batches had been run when a checkpoint was saved."""
    return json.loads(tf.train.load_variable(checkpoint, "data/.ATTRIBUTES/py_state"))["batches"]


def main() -> None:
    """Writes the sample to the folder that the command line names."""
    parser = argparse.ArgumentParser(description="Writes a sample checkpoint.")
    parser.add_argument("folder", type=pathlib.Path, help="where to write; it must not exist")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists, and a sample is never overwritten.")
    with tempfile.TemporaryDirectory() as scratch:
        directory = pathlib.Path(scratch)
        expected = train(directory)
        (name,) = [
            index.stem
            for index in directory.glob("*.index")
            if batches_in(str(index.with_suffix(""))) == BATCHES
        ]
        folder.mkdir(parents=True)
        for path in directory.glob(f"{name}.*"):
            shutil.copy(path, folder)
    # The path is relative, so that the folder can be moved.
    state = f'model_checkpoint_path: "{name}"\nall_model_checkpoint_paths: "{name}"\n'
    (folder / "checkpoint").write_text(state)
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    main()
