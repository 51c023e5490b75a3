#!/usr/bin/env bash
# Runs a command beside a Kubernetes control plane, in an environment that points kubectl at it.
# Run install.sh first. There is no scheduler and no kubelet, so pods stay Pending until the command
# runs them. Anyone on loopback can use the API, so always run this under isolated.sh.
#
# Usage: tools/isolated.sh tools/kubernetes/with_kubernetes.sh COMMAND...
set -euo pipefail

if (($# == 0)); then
    echo "Usage: tools/isolated.sh $0 COMMAND..." >&2
    exit 2
fi
installed=$(cd "$(dirname "$0")/../.." && pwd)/.tools/kubernetes
if [[ ! -f $installed/stamp ]]; then
    echo "Kubernetes is not installed: run tools/kubernetes/install.sh." >&2
    exit 1
fi

scratch=$(mktemp -d)
finish() {
    # The control plane has nothing worth a slow, orderly shutdown.
    { jobs -p | xargs -r kill -KILL && wait; } 2>/dev/null || true
    rm -rf "$scratch" || true
}
trap finish EXIT

# start PROGRAM ARGUMENT...
start() { "$1" "${@:2}" >"$scratch/$1.log" 2>&1 & }

# await ARGUMENT... waits until kubectl succeeds with those arguments.
await() {
    until kubectl "$@" >/dev/null 2>&1; do
        if ((SECONDS > 120)); then
            tail -n 20 "$scratch"/*.log >&2
            echo "Kubernetes did not start." >&2
            exit 1
        fi
        sleep 0.5
    done
}

export PATH=$installed/bin:$PATH:/usr/sbin:/sbin KUBECONFIG=$scratch/config KUBECACHEDIR=$scratch/cache
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY

token=$(openssl rand -hex 16)
echo "$token,tester,tester,system:masters" >"$scratch/tokens.csv"
openssl genpkey -quiet -algorithm RSA -out "$scratch/accounts.key"
cat >"$KUBECONFIG" <<YAML
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: tester}}]
users: [{name: tester, user: {token: "$token"}}]
clusters:
  - name: test
    cluster: {server: "https://127.0.0.1:6443", certificate-authority: certificates/apiserver.crt}
YAML

start etcd --data-dir "$scratch/etcd" --unsafe-no-fsync
# The API server would refuse to list a loopback address as its own endpoint.
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --endpoint-reconciler-type none \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --cert-dir "$scratch/certificates" \
    --service-cluster-ip-range 10.96.0.0/24 --token-auth-file "$scratch/tokens.csv" \
    --service-account-issuer https://localhost --service-account-key-file "$scratch/accounts.key" \
    --service-account-signing-key-file "$scratch/accounts.key"
await get --raw /readyz
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --controllers job,endpointslice,serviceaccount,garbagecollector,podgc
start kubectl proxy --port 8001
await get serviceaccount default

"$@"
