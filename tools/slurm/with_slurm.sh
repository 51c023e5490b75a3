#!/usr/bin/env bash
# Runs a command beside a three-node Slurm cluster, with Slurm's commands on its PATH. Run
# install.sh first. This changes the network and /etc/hosts, so it runs only under isolated.sh.
#
#   n0  is where the command runs. No host has that name, so only Slurm knows its address.
#   n1  is there too. Its name resolves to loopback on the node itself, as on Debian.
#   n2  has a network namespace of its own.
#
# Usage: tools/isolated.sh tools/slurm/with_slurm.sh COMMAND...
set -euo pipefail

export PATH=$PATH:/usr/sbin:/sbin
if (($# == 0)) || [[ -z ${PSCLIENT_ISOLATED:-} ]]; then
    echo "Usage: tools/isolated.sh $0 COMMAND..." >&2
    exit 2
fi
installed=$(cd "$(dirname "$0")/../.." && pwd)/.tools/slurm
if [[ ! -f $installed/stamp ]]; then
    echo "Slurm is not installed: run tools/slurm/install.sh." >&2
    exit 1
fi

ulimit -c 0 # a daemon that crashes must leave no file in the working directory
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" || true' EXIT
libraries=$(echo "$installed"/usr/lib/*-linux-gnu)
export PATH=$installed/usr/bin:$installed/usr/sbin:$PATH SLURM_CONF=$scratch/slurm.conf
export LD_LIBRARY_PATH=$libraries:$libraries/slurm-wlm${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

mkdir "$scratch/state"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(10.77.0.1)
SlurmUser=nobody
SlurmdUser=nobody
AuthInfo=socket=$scratch/munge.socket
PluginDir=$libraries/slurm-wlm
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool-%n
SlurmctldPidFile=$scratch/controller.pid
SlurmdPidFile=$scratch/%n.pid
MailProg=/bin/true
MpiDefault=none
# These two need no cgroups.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,bf_interval=1
# The nodes claim more than the machine has.
SlurmdParameters=config_overrides
NodeName=DEFAULT CPUs=8 RealMemory=512000
NodeName=n0 NodeHostname=localhost NodeAddr=10.77.0.1 Port=17000
NodeName=n1 NodeHostname=localhost NodeAddr=10.77.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=10.77.0.2 Port=17002
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

wait_for() {
    until "$@"; do
        if ((SECONDS > 120)); then
            tail -n 30 "$scratch"/*.log >&2
            echo "Slurm did not start." >&2
            exit 1
        fi
        sleep 0.1
    done
}

# Starts a process that only keeps new namespaces, and makes the file $1 when it has them.
hold() {
    unshare "${@:2}" sh -c 'touch "$0" && exec sleep infinity' "$1" &
    wait_for test -e "$1"
}

printf '127.0.0.1 localhost %s\n10.77.0.2 n2\n' "$HOSTNAME" | tee "$scratch/hosts-n2" >/etc/hosts
echo "127.0.1.1 n1" >>/etc/hosts
echo "10.77.0.1 n1" >>"$scratch/hosts-n2"

hold "$scratch/n2" --net --mount
on_n2=(nsenter --target $! --net --mount)
ip link add n1 type veth peer name n2 netns $!
ip address add 10.77.0.1/24 dev n1
ip link set n1 up
"${on_n2[@]}" umount /etc/hosts # nothing can be mounted on the file of isolated.sh
"${on_n2[@]}" mount --bind "$scratch/hosts-n2" /etc/hosts
"${on_n2[@]}" ip -batch - <<'IP'
link set lo up
address add 10.77.0.2/24 dev n2
link set n2 up
IP

# As root, Slurm would set each job's groups, which an ordinary user's namespace does not allow.
# The command shares Slurm's user namespace, so that it may look into the processes of its jobs.
hold "$scratch/user" --map-user="$(id -u nobody)" --map-group="$(id -g nobody)"
as_nobody=(nsenter --target $! --user --preserve-credentials)

mungekey --create --keyfile "$scratch/munge.key"
"${as_nobody[@]}" munged --foreground --force --origin 127.0.0.1 --key-file "$scratch/munge.key" \
    --socket "$scratch/munge.socket" --pid-file "$scratch/munge.pid" \
    --seed-file "$scratch/munge.seed" >"$scratch/munge.log" 2>&1 &
wait_for test -S "$scratch/munge.socket"

node=("${as_nobody[@]}" slurmd-wlm -D -d "$installed/usr/sbin/slurmstepd-wlm" -N)
"${as_nobody[@]}" slurmctld-wlm -D >"$scratch/controller.log" 2>&1 &
"${node[@]}" n0 >"$scratch/n0.log" 2>&1 &
"${node[@]}" n1 >"$scratch/n1.log" 2>&1 &
"${on_n2[@]}" "${node[@]}" n2 >"$scratch/n2.log" 2>&1 &
all_idle() { [[ $("${as_nobody[@]}" sinfo --noheader --format %D,%t 2>&1) == 3,idle ]]; }
wait_for all_idle

# The command cannot become another user or make a network, so this knocks at ports for it.
export PSCLIENT_TEST_KNOCKS=$scratch
mkfifo "$scratch/ports" "$scratch/answers"
while true; do
    python3 -SI "$installed/../../psclient/tests/knocks.py" <"$scratch/ports" >"$scratch/found" || true
    cat "$scratch/found" >"$scratch/answers"
done &

"${as_nobody[@]}" "$@"
