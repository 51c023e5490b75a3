"""The names that Bazel's toolchain packages load from rules_cc, even for pure Python."""

cc_library = native.cc_library
cc_toolchain = native.cc_toolchain
cc_toolchain_suite = native.cc_toolchain_suite
