#!/usr/bin/env bash
# Runs tests on older releases than `make test` gets. Each set has an environment in .tools/versions.
#
# Usage: tools/test_versions.sh           the suite on the oldest set, and a few tests on each later one
#        tools/test_versions.sh --quick   only a few tests on the oldest set
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH

# The contract tests, those of an export's signatures, one that trains a partitioned Keras model
# through a restart of a ps, and one of the handshake with a gate.
quick=(psclient/tests/tfcompat psclient/tests/keras/test_faults.py::test_through_a_ps_restart)
quick+=(psclient/tests/gate/test_gates.py::test_a_caller_that_does_not_wait_for_the_settings_is_admitted)
quick+=(psclient/tests/serving/test_signatures.py)
training=(psclient/tests/keras/test_{fit,embeddings,lookups,dynamic,parity}.py)

# Usage: install PYTHON_VERSION CONSTRAINT...    Sets $python to that of the new environment.
install() {
    local venv=.tools/versions/$1 base
    base=$(tools/find_python.sh "$1")
    echo "Installing Python $*"
    "$base" -m venv --clear "$venv"
    python=$venv/bin/python
    printf '%s\n' "${@:2}" >"$venv/constraints.txt"
    "$python" -m pip install --quiet --no-compile --constraint "$venv/constraints.txt" \
        --editable '.[dev,yarn]'
    "$python" -m pip check
    "$python" -c 'import skein'
}

# Usage: install_later PYTHON_VERSION TENSORFLOW KERAS
install_later() {
    install "$1" "tensorflow==$2.*" "tf-keras==$2.*" "keras==$3.*"
}

run_tests() {
    "$python" -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
}

if [[ $* != "" && $* != --quick ]]; then
    echo "Usage: $0 [--quick]" >&2
    exit 2
fi

# Each NAME>=VERSION in setup.cfg becomes NAME==VERSION, so a bound that cannot be met fails here.
mapfile -t oldest < <(sed -nE 's/^ +([A-Za-z0-9_-]+)>=([0-9.]+)(,.*)?$/\1==\2/p' setup.cfg)
install "$(sed -n 's/^python_requires = >=//p' setup.cfg)" "${oldest[@]}"
if [[ $* == --quick ]]; then
    run_tests "${quick[@]}"
    exit
fi
run_tests

install_later 3.11 2.20 3.13
run_tests "${quick[@]}" "${training[@]}"

install_later 3.12 2.21 3.14
# The swap that docs/install.md describes.
"$python" -m pip uninstall --quiet --yes tensorflow
"$python" -m pip install --quiet --no-compile 'tensorflow-cpu==2.21.*'
run_tests "${quick[@]}" "${training[@]}"

install_later 3.13 2.22 3.15
run_tests "${quick[@]}" "${training[@]}"
