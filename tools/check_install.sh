#!/usr/bin/env bash
# Installs psclient as a user would, from a wheel and then from a git URL (so from the last commit),
# and runs the README's first example against each, away from the checkout. It does so on the newest
# Python that TensorFlow supports.
#
# Usage: tools/check_install.sh [PYTHON]    PYTHON builds the wheel, and needs the `build` package.
set -euo pipefail

python=$("${1:-python3}" -c 'import sys; print(sys.executable)')
checkout=$(cd "$(dirname "$0")/.." && pwd)
newest_python=$("$checkout/tools/find_python.sh" 3.14)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH TF_CONFIG
cd "$scratch"

awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' \
    "$checkout/README.md" >example.py
if ! grep -q psclient example.py; then
    echo "README.md must have a python block, and the first must use psclient." >&2
    exit 1
fi

# By way of the source distribution, which proves that complete too.
"$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log >&2; exit 1; }

# It starts empty, so the example sees the declared requirements and nothing else. Both installs
# share it, because TensorFlow is slow to unpack.
"$newest_python" -m venv venv

check() {
    echo "Installing $1"
    venv/bin/python -m pip install --quiet --no-compile "$1"
    venv/bin/python -m pip check
    venv/bin/python - <<'PYTHON'
import sys
from importlib.metadata import version
from pathlib import Path

import psclient

package = Path(psclient.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"imported from {package}"
assert (package / "py.typed").exists(), "py.typed is not shipped"
assert (package / "observe/page/page.js").exists(), "the live page is not shipped"
assert not (package / "tests").exists(), "the tests are shipped"
assert version("psclient") == psclient.__version__, "the metadata has another version"
print(f"psclient {psclient.__version__} is imported from {package}")
PYTHON
    venv/bin/psclient --version
    timeout --foreground 300 venv/bin/python example.py
    venv/bin/python -m pip uninstall --quiet --yes psclient
}

check dist/*.whl
check "git+$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")"
echo "The README's example ran from both installs."
