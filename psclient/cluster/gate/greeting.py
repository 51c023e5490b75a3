"""`Greeting`, which reads what a caller sends a gate before it is admitted.

The first bytes say which protocol the caller speaks, and the gate sends nothing before it knows
that. So further protocols can share a task's port and token. There are three:

- gRPC. The caller waits for the server's settings, and then sends a request whose user agent has
  the proofs. gRPC does not compress that header, so it is searched for and nothing is decoded.
- An *invitation*, which is one line with proofs and the addresses of hosts. For as long as that
  connection is open, those hosts are admitted to gRPC with no token. Plain servers need that.
- The parameter store's, which begins with one line of proofs. The task then gets the connection.
"""

from __future__ import annotations

import ipaddress
import re
import struct
from collections.abc import Collection, Iterable

from psclient.cluster.gate import tokens
from psclient.cluster.gate.lobby import MOST_BYTES, Refusal

GRPC = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
INVITATION = b"PSCLIENT INVITE "
STORE = b"PSCLIENT STORE "
ACCEPTED = b"OK\n"
"""The gate's answer to an invitation, once that is in force."""

REFUSAL_TEXT = "This psclient task was not shown its job's token."
FRAME_HEAD_BYTES = 9

# These bound the time that a stranger can take from the gate. gRPC needs far fewer.
_MOST_FRAMES = 32
_MOST_PROOFS = 4

# From RFC 9113.
_HEADERS, _SETTINGS, _PING, _GOAWAY = 1, 4, 6, 7
_ACK = _END_STREAM = 1
_END_HEADERS = 4
_FIRST_EXTENSION = 0xF000  # of the numbers of settings
_UNAUTHENTICATED = "16"  # gRPC's status
_PROOF = re.compile(re.escape(tokens.PROOF_PREFIX).encode() + rb"[0-9a-f]{64}")


def invitation(proofs: Iterable[str], hosts: Iterable[str]) -> bytes:
    """Returns the greeting that has a gate admit `hosts`, which are IP addresses."""
    return INVITATION + f"{','.join(proofs)} {','.join(hosts)}\n".encode()


def to_store(proofs: Iterable[str]) -> bytes:
    """Returns the greeting that has a gate pass its connection to the task's store."""
    return STORE + f"{','.join(proofs)}\n".encode()


class Greeting:
    """The check of one caller of a gate.

    Args:
        proofs: The caller must show one of these.
        settings: The frame with which the gate begins a connection, from `early_settings`.
        is_guest: Whether the caller's host has been invited, so that it may show no proof for gRPC.
            A wrong one is refused even so, by which a client tells a gate from a plain server.

    Attributes:
        passed: Whether the caller is admitted.
        protocol: `GRPC`, `INVITATION` or `STORE`, once that is known.
        for_server: What a caller of gRPC has sent, which TensorFlow is to get first.
        hosts: The hosts of an invitation.
        has_proof: Whether the caller has shown a proof.
    """

    def __init__(self, proofs: Collection[str], settings: bytes, *, is_guest: bool = False) -> None:
        self.passed = self.has_proof = False
        self.protocol: bytes | None = None
        self.for_server = b""
        self.hosts: frozenset[str] = frozenset()
        self._proofs = proofs
        self._settings = settings
        self._is_guest = is_guest
        self._received = bytearray()
        self._read_to = 0  # no byte is examined twice, however they are split
        self._frames = 0
        self._has_request = False
        self._ack: slice | None = None

    def feed(self, data: bytes) -> bytes:
        """Takes the caller's next bytes, and returns what to send it, or raises `Refusal`."""
        self._received += data
        answer = b"" if self.protocol else self._find_protocol()
        try:
            if self.protocol == GRPC:
                self._read_frames()
            elif self.protocol:
                self._read_line()
        except Refusal as refusal:
            raise Refusal(answer + refusal.answer) from None
        # An older gRPC may send a window's worth of its request before it has read the settings.
        most_bytes = MOST_BYTES * (2 if self._has_request else 1)
        if not self.passed and len(self._received) >= most_bytes:
            raise Refusal(answer)
        return answer

    def _find_protocol(self) -> bytes:
        # The gRPC of TensorFlow 2.19 acknowledges settings only when it has more to send.
        # See test_a_caller_that_does_not_wait_for_the_settings_is_admitted.
        handshake = self._settings + _frame(_PING, 0, 0, b"psclient")
        for protocol, answer in (GRPC, handshake), (INVITATION, b""), (STORE, b""):
            if self._received.startswith(protocol):
                self.protocol, self._read_to = protocol, len(protocol)
                return answer
        if not any(each.startswith(self._received) for each in (GRPC, INVITATION, STORE)):
            raise Refusal
        return b""

    def _read_frames(self) -> None:
        """Reads up to the first request, and to the acknowledgement of the gate's settings."""
        received = self._received
        while not self.passed and (start := self._read_to + FRAME_HEAD_BYTES) <= len(received):
            head = received[self._read_to : start]
            end, kind, flags = start + payload_size(head), head[3], head[4]
            if end > MOST_BYTES and not self._has_request:
                raise Refusal
            if end > len(received):
                return
            if kind == _HEADERS and not self._has_request:
                self._has_request, self.has_proof = True, self._shows_proof(start, end)
                as_guest = self._is_guest and not _PROOF.search(received, start, end)
                if not (self.has_proof or as_guest):
                    raise Refusal(_refusal_of(int.from_bytes(head[5:], "big")))
            elif kind == _SETTINGS and flags & _ACK and not self._ack:
                self._ack = slice(self._read_to, end)
            self._frames += 1
            if self._frames > _MOST_FRAMES and not self._has_request:
                raise Refusal
            self._read_to = end
            if self._has_request and self._ack:
                del received[self._ack]  # TensorFlow sends settings too, and takes only one answer
                self.passed, self.for_server = True, bytes(received)

    def _read_line(self) -> None:
        end = self._received.find(b"\n", self._read_to, MOST_BYTES)
        self._read_to = len(self._received)
        if end < 0:
            return
        if not self._shows_proof(0, end):
            raise Refusal
        hosts = self._received[:end].rpartition(b" ")[2]
        try:
            if self.protocol == INVITATION:
                self.hosts = frozenset(map(canonical_host, hosts.decode().split(",")))
        except ValueError:
            raise Refusal from None
        self.passed = self.has_proof = True

    def _shows_proof(self, start: int, end: int) -> bool:
        shown = _PROOF.findall(self._received, start, end)[:_MOST_PROOFS]
        return any(tokens.matches(word.decode(), proof) for word in shown for proof in self._proofs)


def early_settings(payload: bytes) -> bytes:
    """Returns the gate's first frame, given the payload of TensorFlow's.

    It has only gRPC's extensions, which belong in a first frame. TensorFlow allows larger frames
    and windows only once it has seen its own settings acknowledged, so callers must wait for those.
    """
    settings = struct.iter_unpack("!HI", payload)
    extensions = (struct.pack("!HI", *each) for each in settings if each[0] >= _FIRST_EXTENSION)
    return _frame(_SETTINGS, 0, 0, b"".join(extensions))


def payload_size(head: bytes | bytearray) -> int:
    """Returns how many bytes follow the head of an HTTP/2 frame."""
    return int.from_bytes(head[:3], "big")


def canonical_host(address: str) -> str:
    """Returns an IP address in one spelling. That of IPv4 is plain, and not mapped into IPv6."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def _refusal_of(stream: int) -> bytes:
    """Returns the frames that fail a request with a clear message, and end the connection."""
    fields = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": _UNAUTHENTICATED,
        "grpc-message": f"{REFUSAL_TEXT} {tokens.ADVICE} Import psclient before making a strategy.",
    }
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields.items())
    headers = _frame(_HEADERS, _END_STREAM | _END_HEADERS, stream, block)
    return headers + _frame(_GOAWAY, 0, 0, struct.pack("!II", stream, 0))


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    """Returns a string as RFC 7541 has it. It must have fewer than 16,000 characters."""
    high, low = divmod(len(text) - 127, 128)
    size = [len(text)] if high < 0 else [127, low | 128, high] if high else [127, low]
    return bytes(size) + text.encode()
