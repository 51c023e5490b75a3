#!/usr/bin/env bash
# Prints the path of a Python. If that version is not on PATH, micromamba installs it in .tools.
#
# Usage: tools/find_python.sh VERSION    such as 3.10
set -euo pipefail

version=$1
prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/python-$version

# It must run: pyenv has commands for versions that are not selected, and Debian ships venv apart.
"python$version" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && exit

if [[ ! -e $prefix/.installed ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Neither python$version nor micromamba is on PATH. Install one of them." >&2
        exit 1
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" \
        --override-channels --channel conda-forge "python=$version" >&2
    touch "$prefix/.installed"
fi
echo "$prefix/bin/python"
