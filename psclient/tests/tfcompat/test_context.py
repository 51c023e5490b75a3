"""TensorFlow's connection can still be read and changed as `context` expects."""

from psclient.tests.support import counter
from psclient.tfcompat.context import connected_spec, context_id, update_cluster


def test_a_cluster_update_keeps_the_context_and_the_variables(client, cluster):
    variable, original_id, whole = counter(client), context_id(), connected_spec()
    variable.assign(7)
    client.close()
    assert (whole["ps"], whole["worker"]) == (cluster.spec["ps"], cluster.spec["worker"])
    for spec in {**whole, "worker": {0: whole["worker"][0]}}, whole:
        update_cluster(spec)
        assert (connected_spec(), context_id(), variable.numpy()) == (spec, original_id, 7)
