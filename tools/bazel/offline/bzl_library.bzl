"""Bazel's own packages load bzl_library from bazel_skylib, but no test depends on its targets."""

def bzl_library(**_attributes):
    pass
