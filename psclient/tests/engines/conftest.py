"""These tests run on the engine that PSCLIENT_TEST_ENGINE names; see `make test-engines`."""

import contextlib
import os

import pytest

from psclient.tests.engines.rigs import RIGS
from psclient.tests.support import until


@pytest.fixture(scope="session")
def _engine():
    rig = RIGS[os.environ.get("PSCLIENT_TEST_ENGINE", "local")]()
    with rig.started():
        yield rig


@pytest.fixture
def engine(_engine):
    """Every test also shows that its job leaves nothing behind."""
    yield _engine
    with contextlib.suppress(AssertionError):
        until(lambda: not _engine.leftovers(), 30)
    assert _engine.leftovers() == []
