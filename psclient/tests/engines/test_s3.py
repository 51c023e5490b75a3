"""Data files and checkpoints on a real MinIO, whose program PSCLIENT_TEST_MINIO names."""

import contextlib
import gzip
import os
import signal
import subprocess
import time
import urllib.request

import keras
import numpy as np
import portpicker
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.tests.checkpoints.chained_tables import Tables, increment
from psclient.tests.support import LIMIT, in_background, until

pytestmark = pytest.mark.skipif(
    "PSCLIENT_TEST_MINIO" not in os.environ, reason="see make test-engines"
)
ROWS = 100_000
SUM = ROWS * (ROWS - 1) // 2


class Store:
    def __init__(self, folder):
        self._folder, self._address = folder, f"127.0.0.1:{portpicker.pick_unused_port()}"
        self.start()
        self.files, _ = pyarrow.fs.FileSystem.from_uri(self.url("") + "&allow_bucket_creation=true")
        self.files.create_dir("bucket")

    def url(self, path):
        options = f"scheme=http&region=us-east-1&endpoint_override={self._address}"
        return f"s3://tester:a-long-secret@bucket/{path}?{options}"

    def start(self):
        settings = {"ROOT_USER": "tester", "ROOT_PASSWORD": "a-long-secret", "UPDATE": "off"}
        settings |= {"BROWSER": "off", "PROMETHEUS_AUTH_TYPE": "public"}
        command = [os.environ["PSCLIENT_TEST_MINIO"], "server", "--quiet", "--address"]
        self._process = subprocess.Popen(
            [*command, self._address, "--certs-dir", self._folder / "certs", self._folder / "data"],
            env={**os.environ, **{f"MINIO_{name}": value for name, value in settings.items()}},
        )
        until(lambda: self._get("health/cluster") is not None)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def write(self, path, content):
        with self.files.open_output_stream(f"bucket/{path}", compression=None) as file:
            pq.write_table(content, file) if isinstance(content, pa.Table) else file.write(content)

    def names(self, folder):
        found = self.files.get_file_info(
            pyarrow.fs.FileSelector(f"bucket/{folder}", recursive=True)
        )
        return sorted(each.path.removeprefix(f"bucket/{folder}/") for each in found if each.is_file)

    def requests(self, name=""):
        lines = self._get("metrics/v3/api/requests").splitlines()
        counts = (line for line in lines if line.startswith("minio_api_requests_total{"))
        return sum(float(line.split()[-1]) for line in counts if name in line)

    def _get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            opener.open(f"http://{self._address}/minio/{path}") as reply,
        ):
            return reply.read().decode()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        store = Store(tmp_path_factory.mktemp("minio"))
        try:
            lines = b"n,text\n" + b"".join(b"%d,some text to fill a row\n" % n for n in range(ROWS))
            store.write("csv/a.csv", lines)
            store.write("csv/2024/b.csv.gz", gzip.compress(lines))
            columns = {f"c{n}": np.arange(ROWS) for n in range(39)} | {"n": np.arange(ROWS)}
            store.write("wide/day=1/a.parquet", pa.table(columns))
            yield store
        finally:
            store.stop()


def total(batch):
    return tf.reduce_sum(batch["n"])


def test_csv_in_ranges_and_compressed(client, store):
    data = ShardedDataset.from_csv(store.url("csv/**/*.csv*"), 999, {"n": tf.int64}, shuffle=True)
    reports = []
    assert client.run_epoch(total, data, progress=reports.append).total == 2 * SUM
    assert reports[-1].shards > 3 and "secret" not in data.serialize()


@pytest.mark.parametrize("step", [1, 2])
def test_a_row_group_takes_a_few_requests(store, step):
    names = ["n", "day", *(f"c{n}" for n in range(0, 39, step))]
    data, before = ShardedDataset.from_parquet(store.url("wide"), 999, names), store.requests()
    assert sum(int(total(batch)) for batch in data) == SUM
    assert 0 < store.requests() - before <= 4


def test_a_part_of_a_table_is_refused(store):
    store.write("lake/.hoodie/hoodie.properties", b"hoodie.table.name=lake")
    store.write("lake/day=1/a.parquet", pa.table({"n": [1]}))
    with pytest.raises(ValueError, match="lake/ is a table of Hudi"):
        ShardedDataset.from_parquet(store.url("lake/day=1"), 8)


def test_new_files_are_followed(client, store):
    data = ShardedDataset.from_parquet(store.url("new"), 8, {"n": tf.int64}, follow=True)
    for number in (1, 20):
        store.write(f"new/{-number}.parquet", pa.table({"n": [number]}))
        assert client.run_epoch(total, data).total == number


def test_epochs_outlast_a_restart_of_the_store(client, store):
    datasets = (
        ShardedDataset.from_parquet(store.url("wide"), 999, ["n"]),
        ShardedDataset.from_csv(store.url("csv/a.csv"), 999, {"n": tf.int64}),
    )
    store.stop()
    try:
        epochs = [in_background(client.run_epoch, total, data) for data in datasets]
        time.sleep(12)  # the outage, which is longer than pyarrow waits by itself
        assert not any(epoch.done() for epoch in epochs)
    finally:
        store.start()
    assert [epoch.result(LIMIT).total for epoch in epochs] == [SUM, SUM]


def click_model():
    ids, layers = keras.Input((), dtype="int64"), keras.layers
    tables = layers.Embedding(400_000, 32, name="fixed"), psclient.keras.DynamicEmbedding(4, 9000)
    return keras.Model(ids, layers.Dense(1)(layers.Concatenate()([each(ids) for each in tables])))


def test_a_job_saves_there_loses_a_ps_and_recovers(connect, store, caplog):
    ids, seen = np.arange(4096), []
    with psclient.LocalCluster(workers=1, ps=2) as cluster, connect(cluster) as client:
        with client.strategy.scope():
            (model := click_model()).compile("adam", "mse")
        data = ShardedDataset.from_arrays((ids, ids % 2), 64)
        url = store.url("a job")
        client.checkpoint(url, every=100, increments=10, keep=1, model=model, data=data)

        def strike(batch, logs):
            seen.append(batch)
            if len(seen) == 45:
                until(lambda: any("increment-2.index" in name for name in store.names("a job")))
                os.kill(cluster.pid("ps", 1), signal.SIGKILL)

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=strike)]
        psclient.keras.Trainer(model, client).fit(data, epochs=2, verbose=0, callbacks=callbacks)
        assert "fit goes on from epoch 1, batch" in caplog.text and "batch 0." not in caplog.text
        assert model.optimizer.iterations.numpy() == 128 and "cannot see" not in caplog.text
        expected = model(ids).numpy()
    path = psclient.restore(url, model=(local := click_model()))
    np.testing.assert_allclose(local(ids), expected, atol=1e-6)
    name = path.removeprefix("s3://bucket/a job/")
    files = [f"{name}.data-0000{n}-of-00003" for n in range(3)]
    assert store.names("a job") == ["checkpoint", *files, f"{name}.index"]
    assert not store.requests("CopyObject") and "secret" not in caplog.text


def test_the_ps_tasks_write_rows_there_and_load_them(client, store, caplog):
    with client.strategy.scope():
        layers = [psclient.keras.DynamicEmbedding(4, 5000) for _ in range(2)]
    (rows, other), ids = map(psclient.keras.table, layers), np.arange(3000)
    rows.set(ids, np.tile(ids[:, None], 4))
    rows.to_parquet(store.url("some rows"))
    other.load_parquet(store.url("some rows/part-*"))
    np.testing.assert_array_equal(other.get(ids), rows.get(ids))
    assert store.names("some rows") == ["_SUCCESS", "part-00000.parquet", "part-00001.parquet"]
    assert "cannot see" not in caplog.text


@pytest.mark.parametrize("has_store", [True, False])
def test_ordinary_variables_and_tensorflows_own_state_go_there_too(
    connect, cluster, servers, store, has_store
):
    client = connect(cluster if has_store else servers.cluster(workers=1))

    def make(value):
        with client.strategy.scope():
            large, text = tf.Variable(tf.fill([10_000, 1000], value)), tf.Variable(str(value))
            scalar = tf.Variable(value)
        with tf.device("/job:ps/task:0"):
            ids = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1)
        ids.insert("id", value)
        return {"large": large, "text": text, "ids": ids, "scalar": scalar}

    url = store.url(f"ordinary/{has_store}")
    client.checkpoint(url, **make(1.0)).save()
    for load in client.warm_start, lambda url, **things: client.checkpoint(url, **things).restore():
        assert load(url, **(things := make(2.0)))
        assert things["ids"].lookup("id") == 1 and things["text"].numpy() == b"1.0"
        assert (things["large"].numpy() == 1).all() and things["scalar"].numpy() == 1


def test_a_damaged_increment_there_is_named_and_a_save_outlasts_a_restart(client, store):
    tables = Tables(client, "adam").build().train(range(200))
    (checkpointer := client.checkpoint(store.url("damage"), **tables.trackables)).save()
    tables.train([1])
    store.stop()
    try:
        saving = in_background(increment, client, "s3://bucket/damage")
        time.sleep(8)  # the outage
    finally:
        store.start()
    saving.result(LIMIT)
    expected = tables.state()
    last = tables.train([2]) and increment(client, "s3://bucket/damage")
    store.write(f"{last.removeprefix('s3://bucket/')}.index", b"short")
    with pytest.warns(UserWarning, match=f"{last}.index is short or corrupt"):
        assert checkpointer.restore()
    np.testing.assert_equal(tables.state(), expected)


def test_a_wrong_password_or_bucket_is_named_at_once(client, store):
    for url in store.url("x").replace("-long-", "-wrong-"), store.url("x").replace("@b", "@no-b"):
        with pytest.raises(OSError, match="Cannot write checkpoints in s3://[-a-z]*/x") as raised:
            client.checkpoint(url, count=tf.Variable(0))
        assert "secret" not in str(raised.value)
