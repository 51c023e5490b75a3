"""What holds of any bytes that come before a check. `tools/fuzz_gate.py` uses these too."""

from psclient.cluster.gate import greeting, tokens
from psclient.cluster.gate.lobby import MOST_BYTES, Refusal
from psclient.launch.slurm import rank_check
from psclient.tests.knocks import SETTINGS, frame

PROOF = tokens.PROOF_PREFIX + "ab" * 32
OWN_SETTINGS = frame(SETTINGS, payload=bytes(6))


def outcome(check, data, piece_size):
    """Feeds `data` in pieces. Returns the verdict, what was sent back, and how much was taken."""
    sent = b""
    for end in range(piece_size, len(data) + piece_size, piece_size):
        try:
            sent += check.feed(data[end - piece_size : end])
        except Refusal as refusal:
            return "refused", sent + refusal.answer, end
        if check.passed:
            return "passed", sent, end
    return "waiting", sent, len(data)


def check_greeting(data, piece_size):
    """Returns the verdict, which must not depend on how the bytes are split."""
    whole, split = (greeting.Greeting([PROOF], OWN_SETTINGS) for _ in range(2))
    verdict, sent, taken = outcome(split, data, piece_size)
    assert outcome(whole, data, len(data) or 1)[:2] == (verdict, sent)
    assert len(sent) < 500 and PROOF.encode() not in sent
    assert taken < MOST_BYTES * (2 if split.has_proof else 1) + piece_size
    if verdict == "passed":
        assert PROOF.encode() in data[:MOST_BYTES] and split.hosts == whole.hosts
    if verdict == "passed" and split.protocol == greeting.GRPC:
        assert split.for_server + data[taken:] == whole.for_server
        assert whole.for_server.startswith(greeting.GRPC) and len(whole.for_server) < len(data)
    return verdict


def check_rank(data, piece_size):
    """No bytes that were chosen in advance pass, since the challenge is new each time."""
    check = rank_check.RankCheck("secret", "1.0", "127.0.0.1:1", lambda rank: None)
    verdict, sent, taken = outcome(check, data, piece_size)
    assert verdict != "passed" and b"proof" not in sent
    assert taken <= 2 * rank_check.LONGEST_MESSAGE_BYTES + piece_size
    return verdict
