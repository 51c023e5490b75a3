"""Parameter servers that die and freeze, and `recover`."""

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests import models
from psclient.tests.servers import free_address
from psclient.tests.support import LIMIT, Latch, counter

Failure = psclient.ParameterServerFailureError


def test_a_killed_ps_is_named_and_cannot_be_recovered_without_a_checkpoint(
    connect, servers, tmp_path
):
    spec = servers.cluster(workers=1)
    client = connect(spec)
    latch = Latch(client)
    values = [*latch.occupy(), client.schedule(latch.wait)]
    servers.kill("ps", 0)
    for call in (client.join, lambda: client.schedule(latch.wait)):
        with pytest.raises(Failure, match=f"/job:ps/task:0 at {spec['ps'][0]}") as raised:
            call()
    assert isinstance(raised.value, tf.errors.UnavailableError)
    assert all(value.exception() for value in values)
    with pytest.raises(TimeoutError, match="/job:ps/task:0"):
        client.recover(timeout=0.2)
    servers.start("ps", 0)
    with pytest.raises(Failure, match=r"client.checkpoint\(\) was never called"):
        client.recover()


@pytest.mark.slow
def test_a_frozen_ps_is_reported_and_keeps_its_values_when_it_thaws(connect, servers):
    client = connect(servers.cluster(workers=1))
    latch, count = Latch(client), counter(client)
    count.assign(5)
    latch.occupy()
    servers.freeze("ps", 0)
    with pytest.raises(Failure, match="/job:ps/task:0 .* has not answered"):
        client.join(LIMIT)
    servers.thaw("ps", 0)
    client.recover()
    assert client.schedule(tf.function(lambda: count.assign_add(1))).fetch(LIMIT) == 6


def test_recover_restores_every_value_twice_running(connect, servers, tmp_path):
    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def cluster_spec(self):
            return tf.train.ClusterSpec(servers.spec)

    resolver = Resolver(tf.train.ClusterSpec(servers.cluster(ps=2)))
    client = connect(resolver, variable_partitioner=models.partitioner(2))
    model = models.Embedder(client)
    with client.strategy.scope():
        static = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [3]), -1)
    with tf.device("/job:ps/task:1"):
        mutable = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int32, -1)
    mutable.insert(np.int64(0), 40)
    zeros = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(1).repeat()))
    look = tf.function(lambda zeros: static.lookup(tf.constant(0)) + mutable.lookup(next(zeros)))
    assert client.schedule(look, (zeros,)).fetch() == 43
    checkpointer = client.checkpoint(tmp_path, mutable=mutable, **model.trackables)

    for index, address in ((1, None), (0, free_address())):
        client.fetch([client.schedule(model.step) for _ in range(5)])
        expected = models.values_in(checkpointer.save())
        loss = client.schedule(model.step).fetch()
        servers.restart("ps", index, address)
        with pytest.raises(Failure, match=f"/job:ps/task:{index}"):
            client.schedule(model.step)
            client.join(LIMIT)
        client.recover()
        assert len(expected) == 11
        np.testing.assert_equal(model.values(), expected)
        assert client.schedule(model.step).fetch(LIMIT) == loss
        assert client.schedule(look, (zeros,)).fetch(LIMIT) == 43
    assert mutable.lookup(np.int64(1)) == -1
    assert client.schedule(tf.function(lambda: model.step())).fetch(LIMIT) > 0


def test_recover_notices_a_restart_by_itself(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    with client.strategy.scope():
        kept, small, large = tf.Variable(1.0), tf.Variable(2.0), tf.Variable(tf.ones([100_000]))
    checkpointer = client.checkpoint(tmp_path, kept=kept)
    checkpointer.save()
    servers.restart("ps", 0)
    client.recover()
    assert client.schedule(tf.function(lambda: kept + small + large[0])).fetch(LIMIT) == 4
    client.join()
    servers.restart("ps", 0)
    with pytest.raises(Failure):
        checkpointer.save()
    assert tf.train.latest_checkpoint(tmp_path).endswith("ckpt-1")
