# Marks the workspace for --config=offline, which does not read MODULE.bazel.
