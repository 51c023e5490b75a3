"""The entry point of every py_test: runs pytest on the files named in the arguments."""

import os
import sys

import pytest

if __name__ == "__main__":
    # Bazel's tree of inputs is not ours to write a cache to.
    options = ["-p", "no:cacheprovider"]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        options.append(f"--junitxml={report}")
    if selection := os.environ.get("TESTBRIDGE_TEST_ONLY"):  # bazel test --test_filter
        options += ["-k", selection]
    sys.exit(pytest.main(options + sys.argv[1:]))
