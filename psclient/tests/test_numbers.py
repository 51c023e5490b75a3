"""Each of Python's and NumPy's numbers is honoured, whatever its size, or is refused."""

import datetime
import math

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import LIMIT, Latch, counter, queued_together, until

LONG = [1e300, 10**10, math.inf, np.float32(1e30), np.int8(100)]


def test_long_timeouts_of_every_type(connect, cluster):
    client = connect(cluster, **dict.fromkeys(["connect_timeout", "worker_timeout"], 1e300))
    step = tf.function(lambda: tf.constant(1))
    for seconds in LONG:
        assert client.schedule(step, timeout=seconds).fetch(seconds) == 1
        assert psclient.wait([client.schedule(step)], seconds).done
        client.schedule(step)
        client.join(seconds)
        assert client.diagnose(seconds)


@pytest.mark.parametrize("seconds", [np.float16(0.01), 1e-300])
def test_short_timeouts_of_every_type(connect, cluster, seconds):
    client = connect(cluster, kill_timeout=np.float32(60))
    value = client.schedule(Latch(client).wait, timeout=seconds)
    assert isinstance(value.exception(LIMIT), tf.errors.DeadlineExceededError)


@pytest.mark.parametrize("seconds", [math.nan, "5", [1]])
@pytest.mark.shared_client
def test_a_timeout_that_is_no_number_is_refused(client, seconds):
    with pytest.raises(ValueError, match="timeout must be a number"):
        client.join(seconds)


def test_priorities_are_compared_exactly(solo):
    client = solo()
    count = counter(client)
    step = tf.function(lambda: count.assign_add(1))
    priorities = [np.int8(-128), 1 / 3, np.uint64(2**60), np.uint64(2**60 + 1), 1e300]
    with queued_together(client):
        values = [client.schedule(step, priority=priority) for priority in priorities]
    assert client.fetch(values) == [5, 4, 3, 2, 1]


def test_counts_of_a_narrow_type_do_not_overflow(client, tmp_path):
    count = counter(client)
    step = tf.function(lambda: count.assign_add(1))
    client.checkpoint(tmp_path / "never", every=datetime.timedelta.max, count=count)
    client.checkpoint(tmp_path / "often", every=np.int8(100), keep=np.int8(9), count=count)
    for _ in range(300):
        client.schedule(step)
    client.join(LIMIT)
    until(lambda: len([*tmp_path.glob("often/*.index")]) == 3)
    data = psclient.ShardedDataset.from_arrays(np.ones(300), np.int8(100), shard_size=np.uint8(200))
    assert client.run_epoch(tf.size, data).total == 300
    assert psclient.TaskSpec(memory=np.int16(2048)).memory == 2048
    with pytest.raises(ValueError, match="batch_size must be at most"):
        psclient.ShardedDataset.from_arrays(np.ones(3), 10**30)
