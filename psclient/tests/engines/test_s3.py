"""CSV and Parquet files on a real MinIO, whose program PSCLIENT_TEST_MINIO names."""

import contextlib
import gzip
import os
import subprocess
import time
import urllib.request

import numpy as np
import portpicker
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from psclient import ShardedDataset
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

    def requests(self):
        lines = self._get("metrics/v3/api/requests").splitlines()
        counts = (line for line in lines if line.startswith("minio_api_requests_total{"))
        return sum(float(line.split()[-1]) for line in counts)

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
