import pytest

from psclient.cluster.spec import Task
from psclient.rpc.channel import EagerChannel
from psclient.tfcompat.context import context_id


@pytest.fixture
def channel(client, cluster):
    """A channel to worker 0, in the context of a live client."""
    with EagerChannel(Task("worker", 0), cluster.spec["worker"][0], context_id()) as channel:
        yield channel
        channel.release_all()
