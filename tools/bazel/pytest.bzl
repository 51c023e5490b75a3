"""Runs pytest files as Bazel tests."""

load("@rules_python//python:defs.bzl", "py_test")

_MAIN = "//tools/bazel:pytest_main.py"

def pytest_suite(name, srcs, **kwargs):
    """Declares one py_test per file, and a test_suite of them all.

    The target for psclient/tests/core/test_queue.py is core/test_queue.

    Args:
      name: The name of the suite.
      srcs: Test files under psclient/tests.
      **kwargs: Passed to every py_test.
    """
    tests = []
    for src in srcs:
        test = src.removeprefix("psclient/tests/").removesuffix(".py")
        py_test(
            name = test,
            srcs = [_MAIN, src],
            main = _MAIN,
            args = [src],
            data = ["//:setup.cfg"],
            # Generated __init__.py files would change the module names that pytest derives.
            legacy_create_init = False,
            **kwargs
        )
        tests.append(test)
    native.test_suite(name = name, tests = tests)
