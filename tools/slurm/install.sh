#!/usr/bin/env bash
# Unpacks Debian's Slurm into .tools/slurm, unless that is up to date. It installs nothing on the
# machine, so it starts no daemon and needs no root.
#
# Usage: tools/slurm/install.sh
set -euo pipefail

cd "$(dirname "$0")/../.."
target=$PWD/.tools/slurm
stamp=$(cat tools/slurm/install.sh /etc/os-release | cksum)
[[ -f $target/stamp && $(<"$target/stamp") == "$stamp" ]] && exit

rm -rf "$target"
mkdir -p "$target"/apt/{lists,archives}/partial
apt=(apt-get -qq -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::State::lists=$target/apt/lists" -o "Dir::Cache=$target/apt")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
    munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd >/dev/null
for package in "$target"/apt/archives/*.deb; do
    dpkg --extract "$package" "$target"
done
rm -rf "$target/apt"
echo "$stamp" >"$target/stamp"
