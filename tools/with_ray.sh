#!/usr/bin/env bash
# Runs a command in an environment where Ray stays on loopback and reports to nobody.
#
# Usage: tools/isolated.sh tools/with_ray.sh COMMAND...
set -euo pipefail

HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
export HOME RAY_TMPDIR=$HOME
# Without this file Ray asks cloud metadata services where it is, even with statistics off.
echo '{}' >"$HOME/ray_bootstrap_config.yaml"
export NO_GCE_CHECK=true RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# Nodes take 127.0.0.1 as their address, without probing for a route.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
# Actors run at niceness 15 by default, and starve on a busy machine.
export RAY_worker_niceness=0

"$@"
