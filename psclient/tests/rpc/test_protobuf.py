"""Our wire format agrees with the protobuf library's."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from psclient.rpc import protobuf
from psclient.tests.rpc.support import SEEDED, message_classes

Sample = message_classes(
    Sample={
        "number": (1, "int64"),
        "wanted": (2, "bytes"),
        "wide": (3, "fixed64"),
        "narrow": (4, "fixed32"),
        "other": (70_000, "bytes"),
    }
)["Sample"]
INT64, UINT64 = st.integers(-(1 << 63), (1 << 63) - 1), st.integers(0, (1 << 64) - 1)
BYTES = st.binary(max_size=5) | st.just(b"\x12" * 200)
KINDS = {
    "number": INT64,
    "wanted": BYTES,
    "wide": UINT64,
    "narrow": st.integers(0, 1 << 31),
    "other": BYTES,
}
SAMPLES = st.builds(Sample, **{name: st.lists(kind, max_size=2) for name, kind in KINDS.items()})


def wanted(data):
    return [bytes(each) for each in protobuf.submessages(memoryview(data), 2)]


@SEEDED
@given(INT64, UINT64, BYTES)
def test_fields_are_written_as_the_library_writes_them(number, wide, text):
    ours = protobuf.integer(1, number), protobuf.fixed64(3, wide), protobuf.delimited(70_000, text)
    assert b"".join(ours) == Sample(number=[number], wide=[wide], other=[text]).SerializeToString()


@SEEDED
@given(UINT64)
def test_a_varint_is_read_back(number):
    encoded = protobuf.varint(number)
    assert protobuf.read_varint(b"\xff" + encoded + b"\xff", 1) == (number, 1 + len(encoded))


@SEEDED
@given(SAMPLES, SAMPLES)
def test_unknown_fields_of_every_wire_type_are_skipped(first, second):
    data = first.SerializeToString() + second.SerializeToString()
    assert wanted(data) == [*first.wanted, *second.wanted]


def test_the_wanted_number_with_another_wire_type_is_skipped():
    assert wanted(protobuf.integer(2, 300) + protobuf.delimited(2, b"yes")) == [b"yes"]


def test_a_message_cut_anywhere_fails_exactly_when_the_library_fails():
    fields = {"number": [-1], "wanted": [b"a" * 130], "wide": [1], "narrow": [1], "other": [b"b"]}
    data, failures = 2 * Sample(**fields).SerializeToString(), 0
    for end in range(len(data) + 1):
        try:
            expected = Sample.FromString(data[:end]).wanted
        except DecodeError:
            failures += 1
            with pytest.raises(ValueError, match=f"truncated.* after {end} bytes"):
                wanted(data[:end])
        else:
            assert wanted(data[:end]) == expected
    assert failures > 300


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x0e", "unknown wire type 6"),
        (b"\x0b", "unknown wire type 3"),
        (b"\x08" + b"\x80" * 10 + b"\x00", "longer than 10 bytes"),
    ],
)
def test_a_malformed_message_names_its_fault(data, cause):
    with pytest.raises(ValueError, match=f"malformed.*{cause}"):
        wanted(data)
