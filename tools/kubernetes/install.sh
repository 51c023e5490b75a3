#!/usr/bin/env bash
# Fetches the programs of Kubernetes' control plane into .tools/kubernetes, unless that is up to date.
# Needs micromamba.
#
# Usage: tools/kubernetes/install.sh
set -euo pipefail

cd "$(dirname "$0")/../.."
target=$PWD/.tools/kubernetes
packages="kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd openssl"
[[ -f $target/stamp && $(<"$target/stamp") == "$packages" ]] && exit

rm -rf "$target"
# shellcheck disable=SC2086
micromamba create --yes --quiet --prefix "$target" --override-channels --channel conda-forge $packages
echo "$packages" >"$target/stamp"
