"""The code that reads a caller's bytes before it is admitted."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from psclient.cluster.gate import greeting
from psclient.cluster.gate.lobby import MOST_BYTES, Refusal
from psclient.launch.slurm import rank_check
from psclient.tests.gate.properties import (
    OWN_SETTINGS,
    PROOF,
    check_greeting,
    check_rank,
    outcome,
)
from psclient.tests.knocks import HEADERS, PREFACE, SETTINGS, WRONG_PROOF, frame, grpc_call, request

ACK = frame(SETTINGS, 1)
SEEDED = settings(deadline=None, database=None, max_examples=300)
piece_sizes = st.integers(1, 200)
other_frames = st.builds(
    frame, st.sampled_from([0, 2, 3, 6, 8, 9, 200]), st.integers(0, 255), payload=st.binary()
)
HELLO = rank_check.encode(step="1.0", rank=1, challenge="a")


@seed(1)
@SEEDED
@given(
    st.lists(other_frames, max_size=4),
    st.sampled_from(["", WRONG_PROOF, PROOF[:-1], PROOF.upper(), PROOF, f"grpc {PROOF} x"]),
    piece_sizes,
    st.data(),
)
def test_a_request_passes_only_with_the_proof_and_reaches_the_server_whole(
    others, agent, piece_size, data
):
    frames = data.draw(st.permutations([*others, ACK, request(agent)]))
    sent = PREFACE + b"".join(frames)
    assert check_greeting(sent, piece_size) == ("passed" if PROOF in agent else "refused")
    if PROOF in agent:
        (check := greeting.Greeting([PROOF], OWN_SETTINGS)).feed(sent)
        assert check.for_server == PREFACE + b"".join(each for each in frames if each != ACK)


@seed(2)
@SEEDED
@given(
    st.sampled_from(
        [grpc_call(PROOF), greeting.invitation([PROOF], ["::1", "10.0.0.1"]), HELLO * 2]
    ),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 3), st.binary(max_size=4)), max_size=4),
    piece_sizes,
)
def test_damaged_greetings_do_no_harm(data, edits, piece_size):
    for at, removed, inserted in edits:
        data = data[:at] + inserted + data[at + removed :]
    check_greeting(data, piece_size), check_rank(data, piece_size)


@pytest.mark.parametrize(
    "data",
    [
        PREFACE + (1 << 23).to_bytes(3, "big") + bytes([HEADERS]) + bytes(5),
        PREFACE + frame(6, payload=bytes(8)) * 40 + ACK + request(PROOF),
        PREFACE + frame(0, payload=bytes(16_000)) * 5 + ACK + request(PROOF),
        greeting.invitation([PROOF], ["10.0.0.1"] * 8000),
        b"GET / HTTP/1.1\r\n",
        greeting.invitation([PROOF], ["not an address"]),
        greeting.invitation([WRONG_PROOF], ["10.0.0.1"]),
    ],
    ids=[
        "large frame",
        "many frames",
        "many bytes",
        "long line",
        "another protocol",
        "bad host",
        "no proof",
    ],
)
def test_refusals(data):
    assert check_greeting(data, 1) == "refused"


def test_a_large_first_request_may_come_before_the_acknowledgement():
    window = frame(0, stream=1, payload=bytes(16_384)) * 4
    assert check_greeting(PREFACE + request(PROOF) + window + ACK, 1000) == "passed"


def test_an_invitation_of_1500_hosts_fits():
    hosts = {f"2001:db8:1111:2222:3333:4444:5555:{n + 4096:x}" for n in range(1500)}
    line = greeting.invitation([WRONG_PROOF, PROOF], [*hosts, "::ffff:10.0.0.1"])
    check = greeting.Greeting([PROOF], OWN_SETTINGS)
    assert not check.feed(line) and check.passed and len(line) < MOST_BYTES
    assert check.hosts == hosts | {"10.0.0.1"}


def test_a_guest_needs_no_proof_but_cannot_invite():
    def verdict(data):
        return outcome(greeting.Greeting([PROOF], OWN_SETTINGS, is_guest=True), data, 9)[0]

    assert verdict(grpc_call()) == "passed" and verdict(grpc_call(WRONG_PROOF)) == "refused"
    assert verdict(greeting.invitation([], ["10.0.0.1"])) == "refused"


@pytest.mark.parametrize("data", [b"[" * 5000, HELLO + b" " * 5000, HELLO + b'{"proof": []}\n'])
def test_a_rank_that_sends_too_much_or_nonsense_is_refused(data):
    assert check_rank(data, 1) == "refused"


def test_a_ranks_proof_holds_only_for_its_own_challenge_and_address():
    def challenged(address):
        check = rank_check.RankCheck("secret", "1.0", address, lambda rank: None)
        return check, rank_check.decode(check.feed(HELLO))["challenge"]

    def answer(address, challenge):
        hello = rank_check.decode(HELLO)
        return rank_check.encode(
            proof=rank_check.proof("secret", "rank", address, hello, challenge)
        )

    check, challenge = challenged("a:1")
    assert check.feed(recorded := answer("a:1", challenge)) and check.passed
    with pytest.raises(Refusal):
        challenged("a:1")[0].feed(recorded)
    check, challenge = challenged("a:2")
    with pytest.raises(Refusal):  # the rank has dialled a stranger, who passes everything on
        check.feed(answer("a:1", challenge))
