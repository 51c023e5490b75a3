#!/usr/bin/env bash
# Runs a command much as a container would: with a host name, mounts and a network device of its
# own. The device is joined to the caller's bridge, which must be called "pods".
#
# Usage: tools/kubernetes/pod.sh HOST_NAME IP_ADDRESS [SOURCE TARGET]... -- COMMAND...
# Each SOURCE is a file or a directory, which the command sees at its TARGET.
set -euo pipefail

inside=$(
    cat <<'BASH'
set -e
host=$1 address=$2 port=pod${2##*.}
shift 2
hostname "$host"
ip link add eth0 up type veth peer name "$port" netns "$PPID"
nsenter --target "$PPID" --net ip link set "$port" master pods up
ip address add "$address/24" dev eth0
ip link set lo up
while [[ $1 != -- ]]; do
    mount --bind "$1" "$2"
    shift 2
done
exec "${@:2}"
BASH
)

exec unshare --net --mount --uts bash -c "$inside" "$0" "$@"
