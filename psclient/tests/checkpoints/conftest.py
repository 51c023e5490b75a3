"""Lets the tests of checkpoints share a client, although they leave their checkpointers open."""

import pytest

from psclient.client import internals_of


@pytest.fixture
def client(client, request):
    """The usual client. One that is shared is passed on without the test's checkpointers."""
    yield client
    if request.node.get_closest_marker("shared_client"):
        checkpoints = internals_of(client).checkpoints
        for objects in checkpoints.by_directory.values():
            checkpoints.remove(objects)
