"""The names that rules_python exports, bound to Bazel 7's built-in rules."""

py_binary = native.py_binary
py_library = native.py_library
py_test = native.py_test
