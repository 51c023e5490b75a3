"""Stand-ins for a kubelet and for a cluster's DNS, beside the control plane of tools/kubernetes."""

import base64
import contextlib
import datetime
import json
import os
import re
import socket
import socketserver
import struct
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

from psclient.tests.support import in_background, until

ROOT = Path(__file__).parents[3]
PODS = "api/v1/namespaces/default/pods"
LIMIT = 240
_BRIDGE = "10.77.0.1"
_DOMAIN = "default.svc.cluster.local"
_POLL_SECONDS = 0.25


def api(path, body=None, method=None):
    """Sends a request through `kubectl proxy`, and returns the answer."""
    kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
    request = urllib.request.Request(
        f"http://127.0.0.1:8001/{path}",
        body and json.dumps(body).encode(),
        {"Content-Type": f"application/{kind}"},
        method=method,
    )
    with urllib.request.urlopen(request, timeout=LIMIT) as answer:
        return json.load(answer)


def eventually(condition):
    """Like `until`, but polls slowly enough for the API server."""
    return until(lambda: condition() or time.sleep(_POLL_SECONDS), LIMIT)


def expand(text, variables):
    """Replaces `$(NAME)` and `$$` in a word of a command or in a variable, as a kubelet does."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
        text,
    )


def _secret(name, key):
    return base64.b64decode(api(f"api/v1/namespaces/default/secrets/{name}")["data"][key]).decode()


def command_and_variables(pod, secret=_secret):
    """Returns what a kubelet would run for a pod's container, and with which variables."""
    (container,), variables = pod["spec"]["containers"], {}
    for entry in container["env"]:
        if reference := entry.get("valueFrom", {}).get("secretKeyRef"):
            variables[entry["name"]] = secret(**reference)
        elif "valueFrom" in entry:
            path = entry["valueFrom"]["fieldRef"]["fieldPath"]
            field, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
            variables[entry["name"]] = pod["metadata"][field][key]
        else:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
    return [expand(word, variables) for word in container["command"]], variables


def pending_pods():
    """Returns the pods that no node has taken, by host name."""
    pods = api(f"{PODS}?fieldSelector=spec.nodeName=")["items"]
    return {pod["spec"]["hostname"]: pod for pod in pods}


class Node:
    """Runs the pods that a test names, each at an address that no earlier pod had.

    `directory` takes their logs. It also stands for their image, as their working directory, and
    has a subdirectory for each PersistentVolumeClaim.
    """

    def __init__(self, directory):
        self.directory = directory
        self._pods = []

    @contextlib.contextmanager
    def started(self):
        api("api/v1/nodes", {"metadata": {"name": "node"}})
        for command in ("link add name pods up type bridge", f"address add {_BRIDGE}/24 dev pods"):
            subprocess.run(["ip", *command.split()], check=True)
        # A bridge otherwise takes its hardware address from a port, and changes it with them.
        subprocess.run(["ip", "link", "set", "pods", "address", "02:00:00:00:00:01"], check=True)
        (self.directory / "resolv.conf").write_text(
            f"nameserver {_BRIDGE}\nsearch {_DOMAIN} svc.cluster.local cluster.local\n"
            "options ndots:5\n"
        )
        with socketserver.ThreadingUDPServer((_BRIDGE, 53), _NameQuery) as names:
            in_background(names.serve_forever)
            try:
                yield self
            finally:
                for pod in self._pods:
                    pod.kill()
                names.shutdown()

    def run(self, host):
        """Waits until the Job controller has made a pod with that host name, and starts it."""
        description = eventually(lambda: pending_pods().get(host))
        self._pods.append(Pod(description, f"10.77.0.{len(self._pods) + 2}", self.directory))
        return self._pods[-1]


class Pod:
    """The process of one pod, whose status is reported to the API server until it has ended."""

    def __init__(self, description, address, directory):
        self.address, self._description = address, description
        self._metadata = {"name": description["metadata"]["name"]}
        self._path = f"{PODS}/{self._metadata['name']}"
        self._log = directory / f"{self._metadata['name']}.log"
        api(f"{self._path}/binding", {"metadata": self._metadata, "target": {"name": "node"}})
        self._process = self._start(directory)
        self._report("Running", {"running": {"startedAt": _now()}})
        self._ended = in_background(self._follow)

    def pids(self):
        process = psutil.Process(self._process.pid)
        return [each.pid for each in (process, *process.children(recursive=True))]

    def log(self):
        return self._log.read_text()

    def evict(self):
        """Asks for what `kubectl drain` does to a pod."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": self._metadata}
        api(f"{self._path}/eviction", eviction)

    def has_ended(self):
        return self._ended.done()

    def exit_status(self):
        """Waits until the pod has ended."""
        return self._ended.result(LIMIT)

    def kill(self):
        self._process.kill()
        self.exit_status()

    def _start(self, directory):
        spec = self._description["spec"]
        claims = {
            v["name"]: v["persistentVolumeClaim"]["claimName"]
            for v in spec["volumes"]
            if "persistentVolumeClaim" in v
        }
        mounts = [directory / "resolv.conf", "/etc/resolv.conf"]
        for mount in spec["containers"][0]["volumeMounts"]:
            if mount["name"] in claims:
                mounts += [directory / claims[mount["name"]], mount["mountPath"]]
        command, variables = command_and_variables(self._description)
        image = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": ROOT}
        settings = [f"{name}={value}" for name, value in {**image, **variables}.items()]
        pod = [ROOT / "tools/kubernetes/pod.sh", spec["hostname"], self.address, *mounts]
        with self._log.open("w") as log:
            return subprocess.Popen(
                [*pod, "--", "env", "-i", *settings, *command],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _follow(self):
        """Waits until the process ends, stops it if the pod is deleted, and returns its status."""
        while self._process.poll() is None and not self._is_deleted():
            time.sleep(_POLL_SECONDS)
        if self._process.poll() is None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(self._description["spec"]["terminationGracePeriodSeconds"])
            self._process.kill()
        status = self._process.wait()
        status = status if status >= 0 else 128 - status
        ended = {"terminated": {"exitCode": status, "finishedAt": _now()}}
        self._report("Failed" if status else "Succeeded", ended)
        if self._is_deleted():
            api(f"{self._path}?gracePeriodSeconds=0", method="DELETE")
        return status

    def _is_deleted(self):
        return "deletionTimestamp" in api(self._path)["metadata"]

    def _report(self, phase, state):
        (container,) = self._description["spec"]["containers"]
        containers = [{"name": container["name"], "image": container["image"], "state": state}]
        status = {"phase": phase, "podIP": self.address, "containerStatuses": containers}
        api(f"{self._path}/status", {"status": status}, "PATCH")


def _now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def published_addresses():
    """Returns the pods' addresses by full name, from the EndpointSlices of the Services."""
    addresses = {}
    for found in api("apis/discovery.k8s.io/v1/namespaces/default/endpointslices")["items"]:
        service = found["metadata"]["labels"]["kubernetes.io/service-name"]
        for end in found["endpoints"] or ():
            if end["conditions"]["ready"] and "hostname" in end:
                addresses[f"{end['hostname']}.{service}.{_DOMAIN}"] = end["addresses"][0]
    return addresses


class _NameQuery(socketserver.DatagramRequestHandler):
    """Answers one DNS query from `published_addresses`."""

    def handle(self):
        header, labels = self.rfile.read(12), []
        while length := self.rfile.read(1)[0]:
            labels.append(self.rfile.read(length))
        wants_ipv4 = self.rfile.read(4) == struct.pack("!HH", 1, 1)
        question = self.packet[12 : self.rfile.tell()]
        address = published_addresses().get(b".".join(labels).decode().lower())
        answer = b""
        if address and wants_ipv4:  # the name of the question, IPv4, to be kept for 5 seconds
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(address)
        flags = 0x8580 if address else 0x8583  # "no such name"
        self.wfile.write(header[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0))
        self.wfile.write(question + answer)
