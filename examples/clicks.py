"""A DLRM-style click model in Keras 3, trained on files in Criteo's format.

Each line has 40 fields with tabs between them: a label of 0 or 1, 13 integers and 26 tokens. Any
integer or token may be empty. With no files, the script makes some that have a planted signal.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import psclient

BATCH_SIZE = 1024
COUNTS = 13
WIDTH = 16
# How many different tokens each feature has in Criteo's Kaggle data.
TOKENS = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
TOKENS += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
COLUMNS = {
    "clicked": tf.bool,
    **{f"i{i}": np.int64(0) for i in range(COUNTS)},
    **{f"c{i}": "" for i in range(len(TOKENS))},
}
MAX_ROWS = 200_000
# The layers that the integers go through, and those that all features go through after that.
LAYERS = {"wide": ([512, 256, 64, WIDTH], [512, 256]), "narrow": ([64, WIDTH], [64, 32])}
ADAGRAD = {"learning_rate": 0.02, "initial_accumulator_value": 1e-5}


def table_rows(max_rows: int = MAX_ROWS) -> dict[str, int]:
    return {f"c{i}": min(count, max_rows) for i, count in enumerate(TOKENS)}


def click_model(
    rows: Mapping[str, int],
    size: str,
    optimizer: Any,
    multi_hot: Mapping[str, int] | None = None,
    keras: Any = keras,
    raw_ids: str | None = None,
    with_auc: bool = True,
) -> keras.Model:
    """Each token picks a row of its feature's table, and dense layers turn the rows into a chance.

    A feature in `multi_hot` has that many ids, whose rows are summed. If `raw_ids` names a type,
    the inputs are any values of that type, and the tables are dynamic. The benchmarks build the
    same model with tf-keras as `keras`.
    """
    layers, (bottom, top) = keras.layers, LAYERS[size]
    inputs = {"counts": keras.Input((COUNTS,), name="counts")}
    hidden = inputs["counts"]
    for units in bottom:
        hidden = layers.Dense(units, "relu")(hidden)
    vectors = [hidden]
    for name, count in rows.items():
        shape = (multi_hot[name],) if multi_hot and name in multi_hot else ()
        inputs[name] = keras.Input(shape, dtype=raw_ids or "int64", name=name)
        if raw_ids:  # a table must hold the ids of a batch, however few the feature usually has
            table = psclient.keras.DynamicEmbedding(
                WIDTH, max(count + 1, BATCH_SIZE), name=f"{name}_rows"
            )
        else:
            table = layers.Embedding(count, WIDTH)
        found = table(inputs[name])
        vectors.append(layers.Lambda(lambda x: tf.reduce_sum(x, 1))(found) if shape else found)
    hidden = layers.Concatenate()(vectors)
    for units in top:
        hidden = layers.Dense(units, "relu")(hidden)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    metrics = [keras.metrics.AUC(name="auc")] if with_auc else None
    model.compile(optimizer, "binary_crossentropy", metrics=metrics)
    return model


def model_inputs(
    fields: Mapping[str, tf.Tensor],
    clicked: tf.Tensor,
    rows: Mapping[str, int],
    dynamic: bool = False,
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Turns a batch of columns into inputs and labels. For fixed tables, tokens are hashed."""
    counts = tf.cast(tf.stack([fields[f"i{i}"] for i in range(COUNTS)], 1), tf.float32)
    inputs = {"counts": tf.math.log1p(tf.maximum(counts, 0))}
    for name, count in rows.items():
        tokens = fields[name]
        inputs[name] = tokens if dynamic else tf.strings.to_hash_bucket_fast(tokens, count)
    return inputs, tf.cast(clicked, tf.float32)[:, None]


def read(
    files: Sequence[str], rows: Mapping[str, int], dynamic: bool, follow: bool = False
) -> psclient.ShardedDataset:
    """The workers read and parse the files."""
    data = psclient.ShardedDataset.from_csv(
        files, BATCH_SIZE, COLUMNS, header=False, label="clicked", shuffle=True, follow=follow
    )
    return data.map(lambda fields, clicked: model_inputs(fields, clicked, rows, dynamic))


def generate(folder: str, examples: int, files: int = 9) -> list[str]:
    """Writes files in which a click depends on three of the integers and on every third token."""
    random = np.random.default_rng(0)
    counts = random.geometric(0.1, (examples, COUNTS)) - 1
    ids = random.zipf(1.1, (examples, len(TOKENS))) % TOKENS
    effects = random.normal(0, 0.6, 10_007)[(ids + 389 * np.arange(len(TOKENS))) % 10_007]
    score = np.log1p(counts[:, :3]) @ [0.5, -0.4, 0.3] + effects[:, ::3].sum(1)
    labels = score - score.mean() - 1.5 > random.logistic(size=examples)
    tokens = ids * 2654435761 % 2**32
    paths = [f"{folder}/day_{day}.tsv" for day in range(files)]
    for path, part in zip(paths, np.array_split(np.arange(examples), files), strict=True):
        fields = np.hstack([np.char.mod("%d", counts[part]), np.char.mod("%08x", tokens[part])])
        fields[random.random(fields.shape) < 0.05] = ""
        lines = zip(labels[part], map("\t".join, fields.tolist()), strict=True)
        Path(path).write_text("".join(f"{int(label)}\t{line}\n" for label, line in lines))
    return paths


def train(
    files: Sequence[str], size: str, rows: Mapping[str, int], epochs: int, dynamic: bool
) -> float:
    """Trains on all files but the last, and returns the AUC on that one."""
    training, held_out = read(files[:-1], rows, dynamic), read(files[-1:], rows, dynamic)
    with (
        psclient.LocalCluster(workers=2, ps=2) as cluster,
        psclient.Client(cluster) as client,
    ):
        with client.strategy.scope():
            optimizer = keras.optimizers.Adagrad(**ADAGRAD)
            model = click_model(rows, size, optimizer, raw_ids="string" if dynamic else None)
        trainer = psclient.keras.Trainer(model, client)
        trainer.fit(training, epochs=epochs)
        return trainer.evaluate(held_out, verbose=0, return_dict=True)["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", help="files or folders, plain or .gz; the last is held out"
    )
    parser.add_argument("--size", choices=LAYERS, default="narrow", help="of the dense layers")
    parser.add_argument("--max-rows", type=int, default=MAX_ROWS, help="of a table")
    parser.add_argument("--examples", type=int, default=200_000, help="to make, with no files")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="give each token a row of its own")
    options = parser.parse_args()
    if min(options.max_rows, options.epochs) < 1 or options.examples < 100:
        parser.error("--max-rows and --epochs must be at least 1, and --examples at least 100")
    if len(options.files) == 1:
        parser.error("give at least two files, because the last one is held out")

    with tempfile.TemporaryDirectory() as folder:
        files = options.files or generate(folder, options.examples)
        try:
            rows = table_rows(options.max_rows)
            auc = train(files, options.size, rows, options.epochs, options.dynamic)
        except (OSError, ValueError, tf.errors.OpError) as error:
            sys.exit(str(error).partition("\n")[0])  # it names the file and the cause
    print(f"Held-out AUC: {auc:.4f}")


if __name__ == "__main__":
    main()
