"""What a ps says that it uses, against what the system says."""

import psutil
import pytest
import tensorflow as tf

from psclient.client import internals_of
from psclient.cluster import usage
from psclient.tests.support import until


def test_the_memory_cpu_and_traffic_are_those_of_its_process(client, cluster):
    monitor, process = internals_of(client).monitor, psutil.Process(cluster.pid("ps", 0))

    def totals():
        return until(lambda: monitor.recent_ps_usage().get(0)).totals

    with tf.device("/job:ps/task:0"):
        values = tf.Variable(tf.ones([1000, 1000]))
    before, size = totals(), 4_000_000
    for _ in range(5):
        values.numpy()
    cpu_seconds = sum(process.cpu_times()[:2])
    until(lambda: totals().sent - before.sent >= 5 * size and totals().cpu_seconds >= cpu_seconds)
    after = totals()
    assert after.sent - before.sent < 6 * size and 0 < after.received - before.received < size
    assert after.cpu_seconds <= sum(process.cpu_times()[:2]) + 0.05
    assert after.memory == pytest.approx(process.memory_info().rss, rel=0.2)
    assert after.memory < after.memory_limit and 0 < after.cores <= psutil.cpu_count()


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "150000 100000\n", "memory.max": "4096\n"}, 1.5, 4096),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, float("inf"), float("inf")),
        ({"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2, float("inf")),
        (
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"},
            float("inf"),
            float("inf"),
        ),
        ({"memory/memory.limit_in_bytes": "8192"}, float("inf"), 8192),
    ],
)
def test_a_containers_limits(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_CGROUPS", tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usage._container_cores(), usage._container_memory()) == (cores, memory)
