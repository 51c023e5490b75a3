"""The checkpoints of `run`: the evaluator gets each, and they outlast an attempt."""

import os
import time

import pytest

import psclient
from psclient.roles.chief_storage import ChiefStorage

TASKS = {"worker": 1, "ps": 1}


@pytest.mark.slow
def test_a_slow_evaluator_gets_every_checkpoint_and_only_those_to_keep_stay(tmp_path, monkeypatch):
    """The directory is a relative one, and the first attempt works in a temporary folder."""

    def train(client):
        import tensorflow as tf

        os.makedirs("runs/a", exist_ok=True)
        with client.strategy.scope():
            steps = tf.Variable(0)
        checkpointer = client.checkpoint("runs/a", every=1, keep=2, steps=steps)
        checkpointer.restore()
        step = tf.function(lambda: steps.assign_add(1))
        for _ in range(4):
            client.schedule(step)
        client.join()
        if psclient.current_task().attempt == 0:
            raise RuntimeError("The first attempt fails.")
        (tmp_path / "trained").touch()

    def evaluate(path):
        import tensorflow as tf

        while not (tmp_path / "trained").exists():
            time.sleep(0.01)
        return tf.train.load_variable(path, "steps/.ATTRIBUTES/VARIABLE_VALUE")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    events, options = [], {"evaluate_fn": evaluate, "checkpoint_dir": "runs/a"}
    psclient.run(train, TASKS, retries=1, files=[__file__], monitor=events.append, **options)
    assert [event.detail[1] for event in events if event.kind == "evaluated"] == [*range(1, 9)]
    assert sorted(path.stem for path in tmp_path.glob("runs/a/*.index")) == ["ckpt-7", "ckpt-8"]


def test_a_checkpoint_is_held_until_it_has_been_evaluated():
    evaluated, held = {"/runs/ckpt-1"}, []
    storage = ChiefStorage(os.getcwd(), "/runs", evaluated, held.append)
    assert storage.deletable(["/runs/ckpt-1", "/runs/ckpt-2"]) == ["/runs/ckpt-1"]
    assert storage.deletable(["/best/ckpt-2"]) == ["/best/ckpt-2"] and held == [["/runs/ckpt-2"]]


@pytest.mark.slow
def test_the_evaluator_loads_a_dynamic_table_from_each_full_checkpoint(tmp_path):
    def make():
        import keras

        table = psclient.keras.DynamicEmbedding(1, 50_000, embeddings_initializer="zeros")
        return keras.Sequential([keras.Input((), dtype="int64"), table])

    def train(client):
        import numpy as np

        with client.strategy.scope():
            (model := make()).compile("adam", "mse")
        trainer, ids = psclient.keras.Trainer(model, client), np.arange(10_000)
        trainer.fit(ids, ids, batch_size=10_000, verbose=0)
        client.checkpoint(tmp_path, every=1000, increments=1, model=model)
        trainer.fit(np.arange(10_000, 10_003), np.ones(3), batch_size=1, verbose=0)
        return len([*tmp_path.rglob("increment-*.index")])

    def evaluate(path):
        psclient.restore(path, model=(model := make()))
        return model.layers[0].size()

    events, options = [], {"evaluate_fn": evaluate, "checkpoint_dir": tmp_path}
    assert psclient.run(train, TASKS, monitor=events.append, **options) == 3
    assert [event.detail[1] for event in events if event.kind == "evaluated"] == [10_000, 10_003]


def test_a_path_in_the_attempts_own_folder_is_moved_home_or_refused(tmp_path, monkeypatch):
    scratch, home, shipped = (tmp_path / name for name in ("scratch", "home/work", "shipped"))
    scratch.mkdir(), shipped.mkdir()
    (scratch / "given").symlink_to(shipped)
    (scratch / "fetched").mkdir()
    (scratch / "fetched/ckpt-1.index").touch()
    monkeypatch.chdir(scratch)
    local, remote = (ChiefStorage(each, None, set(), print) for each in (str(home), None))
    expected = {
        "runs/a": home / "runs/a",
        scratch / "runs": home / "runs",
        "../beside": home.parent / "beside",
        "given/a": shipped / "a",
        tmp_path / "elsewhere": tmp_path / "elsewhere",
    }
    for path, lasting in expected.items():
        assert {local.locate(path, to_save=way) for way in (True, False)} == {str(lasting)}
    assert local.locate("fetched", to_save=False) == str(scratch / "fetched")
    assert remote.locate("given", to_save=False) == str(scratch / "given")
    assert remote.locate(shipped, to_save=True) == str(shipped)
    for path in "runs", scratch / "runs":
        with pytest.raises(ValueError, match="runs.*lasts only as long as this attempt"):
            remote.locate(path, to_save=True)
