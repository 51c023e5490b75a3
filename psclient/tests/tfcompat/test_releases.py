"""A release of TensorFlow or Keras that is not tested is named at the start."""

from pathlib import Path

import keras
import pytest
import tensorflow as tf

from psclient.tests.support import run_python
from psclient.tfcompat import releases

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("version", ["2.19.0", "2.20.0-rc0", "2.21.0+cpu", "2.22.17"])
def test_a_tested_release_passes_in_silence(monkeypatch, version):
    monkeypatch.setattr(tf, "__version__", version)
    assert releases.check_installed() is None


@pytest.mark.parametrize(
    ("library", "version"), [(tf, "2.18.1"), (tf, "2.9.0"), (keras, "3.11.3"), (keras, "2.15.0")]
)
def test_an_older_release_is_refused(monkeypatch, library, version):
    monkeypatch.setattr(library, "__version__", version)
    with pytest.raises(ImportError, match=rf"(?i)but this is {library.__name__} {version}\."):
        releases.check_installed()


@pytest.mark.parametrize(
    ("library", "version"), [(tf, "2.100.0-dev20300101"), (tf, "3.0.0"), (keras, "4.0.0")]
)
def test_a_newer_release_gets_a_warning(monkeypatch, library, version):
    monkeypatch.setattr(library, "__version__", version)
    with pytest.warns(RuntimeWarning, match=f"(?i)tested with {library.__name__} {version},"):
        releases.check_installed()


def test_a_client_and_a_server_are_refused_before_they_start():
    script = """if True:
        import psclient, tensorflow as tf
        tf.__version__ = "2.16.2"
        for name in ("serve", "Client"):
            try:
                getattr(psclient, name)()
            except ImportError as error:
                print(error)
    """
    assert run_python(script).count("but this is TensorFlow 2.16.2.") == 2


@pytest.mark.parametrize(
    "tested",
    [releases.TENSORFLOW, releases.KERAS, releases.TestedReleases("NumPy", "1.26", "2.5")],
    ids=lambda tested: tested.library,
)
def test_pip_and_the_manual_have_the_same_range(tested):
    major, minor = tested.newest.split(".")
    requirement = f"{tested.library.lower()}>={tested.oldest},<{major}.{int(minor) + 1}"
    assert requirement in (ROOT / "setup.cfg").read_text().split()
    row = f"| {tested.library} | {tested.oldest} to {tested.newest} |"
    assert row in (ROOT / "docs/install.md").read_text()
