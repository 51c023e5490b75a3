"""A client refuses a psclient server of another version, and names both."""

import pytest
import tensorflow as tf

import psclient
from psclient.membership import connection
from psclient.tests.support import LIMIT, counter, until, until_live


def refusal(job, index, version):
    text = f"/job:{job}/task:{index} at .* runs psclient {version}, but this client is psclient "
    return pytest.raises(RuntimeError, match=text + psclient.__version__)


@pytest.mark.parametrize("job", ["ps", "worker"])
def test_at_the_start(servers, connect, job):
    spec = servers.cluster(workers=1, token="")
    servers.restart(job, 0, token="", version="9.1")
    with refusal(job, 0, "9.1"):
        connect(spec)


def test_a_ps_of_the_first_release(servers, connect):
    spec = servers.cluster(workers=1)
    with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{spec['ps'][0]}") as session:
        session.run(tf.io.write_file("ram://psclient-usage-1/a", ""))  # that ps has this name
    with refusal("ps", 0, "0.1.0"):
        connect(spec)


def test_a_worker_that_comes_later_is_tried_once_and_again_when_it_has_restarted(
    servers, connect, monkeypatch
):
    client = connect(servers.cluster(workers=1, token=""))
    with refusal("worker", 1, "9.1"):
        client.add_worker(servers.start("worker", 1, token="", version="9.1"))
    assert [*client.status().workers] == [0]
    servers.restart("worker", 0, token="", version="9.1")
    with refusal("worker", 0, "9.1"):
        client.schedule(tf.function(lambda: tf.constant(1)))
        client.join(LIMIT)

    (member,), tries, change_tasks = (
        client._membership.of_job("worker"),
        [],
        connection.change_tasks,
    )
    monkeypatch.setattr(
        connection, "change_tasks", lambda to: (tries.append("worker" in to), change_tasks(to))
    )
    for _ in range(3):
        member.expected.set()
        until(lambda: not member.expected.is_set())
    assert not any(tries) and member.is_barred

    servers.restart("worker", 0, token="")
    until_live(client, 0)
    until(lambda: not client._membership.shortage)
    assert client.schedule(tf.function(lambda: tf.constant(7))).fetch(LIMIT) == 7


def test_a_ps_that_returns_as_another_version(servers, connect, tmp_path):
    client = connect(servers.cluster(workers=1, token=""))
    count = counter(client)
    count.assign(5)
    client.checkpoint(tmp_path, count=count).save()
    servers.restart("ps", 0, token="", version="9.1")
    with refusal("ps", 0, "9.1"):
        client.recover(LIMIT)
    servers.restart("ps", 0, token="")
    client.recover(LIMIT)
    assert count.numpy() == 5
