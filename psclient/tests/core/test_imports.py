"""The core stands without TensorFlow."""

import os
import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
import psclient.core

for module in pkgutil.walk_packages(psclient.core.__path__, "psclient.core."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_the_core_imports_neither_tensorflow_nor_numpy():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=environment, text=True, timeout=60
    )
    modules = set(output.split())
    assert "psclient.core.queue" in modules
    assert not modules & {"tensorflow", "numpy"}
