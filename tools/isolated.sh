#!/usr/bin/env bash
# Runs a command with no network but loopback, and ends every process it started when it ends.
# Linux only. A user other than root needs user namespaces, and appears as root inside.
#
# Usage: tools/isolated.sh COMMAND...
set -euo pipefail

if (($# == 0)); then
    echo "Usage: $0 COMMAND..." >&2
    exit 2
fi

namespaces=(--net --mount --pid --fork --mount-proc --kill-child)
((EUID == 0)) || namespaces+=(--map-root-user)

inside=$(
    cat <<'BASH'
set -e
ip() { PATH=$PATH:/usr/sbin:/sbin command ip "$@"; }
ip link set lo up
# getaddrinfo(AI_ADDRCONFIG) does not count 127.0.0.1 as an address.
ip address add 127.0.0.2/8 dev lo

# Daemons advertise the host's name, whose usual address does not exist here.
hosts=$(mktemp)
echo "127.0.0.1 localhost $HOSTNAME" >"$hosts"
chmod a+r "$hosts"
mount --bind "$hosts" /etc/hosts
rm "$hosts"

export PSCLIENT_ISOLATED=1

# No exec: this shell is process 1, which must reap orphans and gets no default signal handling.
"$@" || exit
BASH
)

# unshare ignores SIGTERM while it waits, so this shell stays to take the signal, and its death
# kills the rest.
setpriv --pdeathsig KILL unshare "${namespaces[@]}" bash -c "$inside" "$0" "$@" || exit
