"""The examples' two models in NumPy, with their data. Each keeps all its rows in one table.

`start` returns the table and then the dense variables, `ids` the rows of a batch, and `gradients`
those of the same rows and variables. `score` is taken on held-out data.
"""

from __future__ import annotations

import numpy as np

from ratings import load_ratings

_LAYERS = (13, 64), (64, 16), (432, 64), (64, 32), (32, 1)


class Clicks:
    """The narrow click model, on 4,000,000 examples in which two of the features also interact."""

    steps, _BATCH, _HELD_OUT = 3906, 1024, 200_000

    def __init__(self) -> None:
        from clicks import TOKENS

        random, count = np.random.default_rng(0), self.steps * self._BATCH + self._HELD_OUT
        self._counts = np.log1p(random.geometric(0.1, (count, 13)) - 1).astype(np.float32)
        rows, effects = np.minimum(TOKENS, 20_000), random.normal(0, 0.6, 10_007)
        self._ids, self._rows = np.empty((count, 26), np.int32), int(rows.sum())
        score, pair = self._counts[:, :3] @ [0.5, -0.4, 0.3], np.full(count, 2.0)
        for feature, tokens in enumerate(TOKENS):
            ids = (random.zipf(1.1, count // 8) % tokens)[random.integers(count // 8, size=count)]
            self._ids[:, feature] = ids % rows[feature] + rows[:feature].sum()
            effect = effects[(ids + 389 * feature) % 10_007]
            score += effect * (feature % 3 == 0)
            pair = pair * effect if feature in (1, 4) else pair
        score += pair
        self._labels = (score - score.mean() - 1.5 > random.logistic(size=count)).astype(np.float32)

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        values = [random.uniform(-0.05, 0.05, (self._rows, 16))]
        for shape in _LAYERS:
            values += (
                random.uniform(-1, 1, shape) * (6 / sum(shape)) ** 0.5,
                np.zeros((1, shape[1])),
            )
        return [value.astype(np.float32) for value in values]

    def ids(self, step: int) -> np.ndarray:
        return self._ids[step * self._BATCH :][: self._BATCH].ravel().astype(np.int64)

    def gradients(self, step: int, rows: np.ndarray, *dense: np.ndarray) -> list[np.ndarray]:
        batch = slice(step * self._BATCH, (step + 1) * self._BATCH)
        *inputs, logits = self._forward(batch, rows, dense)
        error = (1 / (1 + np.exp(-logits.clip(-30, 30))) - self._labels[batch, None]) / self._BATCH
        found: list[np.ndarray] = []
        for layer in reversed(range(len(_LAYERS))):
            found[:0] = inputs[layer].T @ error, error.sum(0, keepdims=True)
            error = error @ dense[2 * layer].T
            if layer == 2:
                of_rows, error = error[:, 16:].reshape(-1, 16), error[:, :16]
            error = error * (inputs[layer][:, : error.shape[1]] > 0)
        return [of_rows, *found]

    def score(self, table: np.ndarray, *dense: np.ndarray) -> float:
        """Returns the AUC."""
        batch = slice(-self._HELD_OUT, None)
        logits = self._forward(batch, table[self._ids[batch]], dense)[-1][:, 0]
        in_order = self._labels[batch][logits.argsort()] > 0
        return float(np.cumsum(~in_order)[in_order].mean() / np.sum(~in_order))

    def _forward(
        self, batch: slice, rows: np.ndarray, dense: tuple[np.ndarray, ...]
    ) -> list[np.ndarray]:
        """Returns the input of each layer, and the logits."""
        values = [self._counts[batch]]
        for layer in range(len(_LAYERS)):
            out = values[-1] @ dense[2 * layer] + dense[2 * layer + 1]
            out = out if layer == len(_LAYERS) - 1 else np.maximum(out, 0)
            values.append(np.hstack([out, rows.reshape(len(out), -1)]) if layer == 1 else out)
        return values


class MovieLens:
    """The recommender, for four epochs. A row is a bias and 32 factors, and nothing is dense."""

    _BATCH = 512

    def __init__(self) -> None:
        train, test = load_ratings(None).split()
        self._rows = train.user_count + train.movie_count
        self._pairs, self._held_out = (
            np.stack([part.users, part.movies + train.user_count], 1) for part in (train, test)
        )
        self._mean, self._spread = float(train.stars.mean()), float(train.stars.std())
        self._stars, self._held_out_stars = train.stars, test.stars
        self._random = np.random.default_rng(0)
        self._order = np.concatenate([self._random.permutation(len(train)) for _ in range(4)])
        self.steps = len(self._order) // self._BATCH

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        self._random = random
        return [(random.uniform(-0.05, 0.05, (self._rows, 33)) * (np.arange(33) > 0)).astype("f4")]

    def ids(self, step: int) -> np.ndarray:
        return self._pairs[self._batch(step)].ravel()

    def gradients(self, step: int, rows: np.ndarray) -> list[np.ndarray]:
        kept = (self._random.random((self._BATCH, 2, 33)) > 0.3) / 0.7  # dropout
        kept[..., 0] = 1
        rows = rows.reshape(kept.shape) * kept
        error = self._predict(rows) - self._stars[self._batch(step)]
        slopes = rows[:, ::-1] * kept
        slopes[..., 0] = 1
        gradient = slopes * error[:, None, None] * 2 * self._spread / self._BATCH
        return [gradient.reshape(-1, 33).astype(np.float32)]

    def score(self, table: np.ndarray) -> float:
        """Returns the RMSE."""
        errors = self._predict(table[self._held_out]) - self._held_out_stars
        return float(np.sqrt(np.mean(errors**2)))

    def _batch(self, step: int) -> np.ndarray:
        return self._order[step * self._BATCH :][: self._BATCH]

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        score = rows[..., 0].sum(1) + rows[..., 1:].prod(1).sum(1)
        return self._mean + self._spread * score
