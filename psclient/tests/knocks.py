"""Tries ports with no token, as a stranger would. It needs only the standard library.

As a program it reads `[[pid, port, gate's source port], ...]` from stdin, and prints what answered.
Run by root, it knocks as another user. In a network of the tests' own it also knocks from a new
network namespace.
"""

import contextlib
import ctypes
import json
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS = 0, 1, 4
WRONG_PROOF = "psclient-proof/" + "0" * 64
STRANGER = 65_533
SECONDS = 1.0
_HERE, _THERE = "10.99.0.1", "10.99.0.2"
_NEW_NETWORK = 0x40000000
_IP_LOCAL_PORT_RANGE = 51


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, stream) + payload


def request(agent=""):
    """The frames that ask a TensorFlow server for its devices."""
    fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/tensorflow.WorkerService/GetStatus"),
        (":authority", "localhost"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        ("user-agent", agent),
    ]
    block = b"".join(bytes([0, len(n), *n.encode(), len(v), *v.encode()]) for n, v in fields)
    return frame(HEADERS, 4, 1, block) + frame(DATA, 1, 1, bytes(5))


def grpc_call(agent=""):
    return PREFACE + frame(SETTINGS) + frame(SETTINGS, 1) + request(agent)


# What is sent, and what is in the reply only if it has been let in.
KNOCKS = [
    (grpc_call(), b"/job:"),
    (grpc_call(WRONG_PROOF), b"/job:"),
    (f"PSCLIENT INVITE {WRONG_PROOF} 127.0.0.1,{_THERE}\n".encode(), b"OK\n"),
    *(
        (b"GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n" % path, b" 200 ")
        for path in (b"/", b"/metrics", b"/data/runs")
    ),
]


def is_answered(connection, sign, seconds=SECONDS):
    received = b""
    with contextlib.suppress(OSError):
        connection.settimeout(seconds)
        while sign not in received and (more := connection.recv(1 << 16)):
            received += more
    return sign in received


def knock(host, port, data, sign, source_port=0):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
        with contextlib.suppress(OSError):
            connection.settimeout(SECONDS)
            if source_port:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                try:
                    connection.bind(("127.0.0.1", source_port))
                except OSError:  # it may still have Linux choose from a range of one port
                    only = struct.pack("HH", source_port, source_port)
                    connection.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, only)
            connection.connect((host, port))
            connection.sendall(data)
            return is_answered(connection, sign, 10 * SECONDS)
    return False


def _answers(hosts, ports):
    tries = [(host, port, *each) for host in hosts for port, _ in ports for each in KNOCKS]
    if os.geteuid() == STRANGER and "127.0.0.1" in hosts:  # it poses as the gate
        tries += [("127.9.9.9", port, *KNOCKS[0], source) for port, source in ports if source]
    with ThreadPoolExecutor(len(tries)) as pool:
        results = pool.map(lambda arguments: knock(*arguments), tries)
        return [f"{t[0]}:{t[1]}" for t, answered in zip(tries, results, strict=True) if answered]


def _as_stranger(action):
    """Returns what `action` returns in a fork of this process."""
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.write(writer, json.dumps(action()).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    with open(reader) as result:
        return json.load(result)


def _knock_in(network, ports, from_outside):
    libc = ctypes.CDLL(None)
    is_root = os.geteuid() == 0 and " 4294967295" in open("/proc/self/uid_map").read()
    if os.stat(network).st_ino != os.stat("/proc/self/ns/net").st_ino:
        assert libc.setns(os.open(network, os.O_RDONLY), 0) == 0
    if from_outside:
        name = f"knock{os.getpid()}"
        assert libc.unshare(_NEW_NETWORK) == 0
        subprocess.check_call(
            f"""PATH=$PATH:/usr/sbin:/sbin; set -e
            there="nsenter --net={network} ip"
            $there link add {name} up type veth peer name eth0 netns {os.getpid()}
            $there address add {_HERE}/24 dev {name}
            ip address add {_THERE}/24 dev eth0; ip link set eth0 up""",
            shell=True,
        )
        try:
            return _answers([_HERE], ports)
        finally:
            subprocess.check_call("PATH=$PATH:/usr/sbin:/sbin ip link delete eth0", shell=True)
    if is_root:
        socket.getaddrinfo("127.0.0.1", 1)  # it imports a codec, which the stranger may not read
        os.setgid(STRANGER), os.setuid(STRANGER)
    return _answers(["127.0.0.1", "127.9.9.9", "::1"][: 2 + socket.has_ipv6], ports)


if __name__ == "__main__":
    networks, found = {}, []
    for pid, *ports in json.load(sys.stdin):
        path = f"/proc/{pid}/ns/net"
        networks.setdefault(os.stat(path).st_ino, (path, []))[1].append(ports)
    for path, ports in networks.values():
        for outside in [False, True] if os.environ.get("PSCLIENT_ISOLATED") else [False]:
            found += _as_stranger(lambda: _knock_in(path, ports, outside))  # noqa: B023
    print(json.dumps(sorted({*found})))
