"""Private names of TensorFlow and Keras stay in the modules that are meant for them."""

import ast
import re
from pathlib import Path

import psclient

ROOT = Path(psclient.__file__).parent
TESTS = ROOT / "tests"
# Generated protobuf classes describe stable formats, so any module may use them.
PRIVATE = re.compile(r"(tensorflow\.(python|core)|(tf_)?keras\.src)\b(?!.*_pb2\b)")


def private_imports(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if PRIVATE.match(name)]


def test_every_form_of_private_import_is_seen():
    assert private_imports("import tensorflow.python.eager")
    assert private_imports("from tensorflow import python")
    assert private_imports("from tensorflow.core.function import trace_type")
    assert private_imports("def f():\n    from keras.src import backend")
    assert not private_imports("from tensorflow.core.framework.tensor_pb2 import TensorProto")


def test_only_tfcompat_imports_private_names():
    allowed = TESTS, ROOT / "tfcompat"
    found = {
        str(path.relative_to(ROOT)): names
        for path in ROOT.rglob("*.py")
        if not any(map(path.is_relative_to, allowed))
        if (names := private_imports(path.read_text()))
    }
    assert not found


def test_the_tests_that_workarounds_name_exist():
    def find(pattern, *folders):
        paths = [path for folder in folders for path in folder.rglob("*.py")]
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    named = find(r"\b(test_\w+)\b(?!\.py)", ROOT / "tfcompat", ROOT / "rpc", ROOT / "graphs")
    assert named
    assert not named - find(r"def (test_\w+)", TESTS)
