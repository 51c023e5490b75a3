"""Who reads which share, and from where, without any process."""

from hypothesis import given
from hypothesis import strategies as st

from psclient.values.shares import Share, ShareLedger, Sharing

WORKERS = st.sets(st.integers(0, 20), min_size=1)


@given(WORKERS, WORKERS)
def test_each_share_has_one_reader_and_moves_only_if_that_is_lost(live, absent):
    ledger = ShareLedger(Sharing.CONTEXT, live | absent)
    held = {worker: ledger.shares_of(worker, live) for worker in live}
    count = len(live | absent)
    assert sorted(s for shares in held.values() for s in shares) == [
        Share(number, count) for number in range(count)
    ]
    fewer = live - {min(live)}
    for worker in fewer:
        assert ledger.owner_of(held[worker][0]) == worker
        assert set(held[worker]) <= set(ledger.shares_of(worker, fewer))


def test_only_the_latest_reading_of_the_rightful_reader_counts():
    ledger, share = ShareLedger(Sharing.CONTEXT, [0, 1]), Share(1, 2)
    standing_in = ledger.begin(share, 0, live=[0])
    standing_in.position = 5
    returned, late = ledger.begin(share, 1, live=[0, 1]), ledger.begin(share, 0, live=[0, 1])
    standing_in.position = late.position = 9
    assert ledger.is_current(share, returned)
    assert ledger.begin(share, 1, live=[0, 1]).position == 5


def test_a_bookmark_is_carried_into_a_later_division():
    ledger = ShareLedger(Sharing.CONTEXT, [0, 1])
    places = [ledger.begin(Share(worker, 2), worker, [0, 1]) for worker in (0, 1)]
    places[0].position, places[1].position = 30, 90
    bookmark = ledger.bookmark()
    places[0].position = 60
    ledger.set_workers([0, 1, 2])
    assert ledger.begin(Share(2, 3), 2, [2]).position == 40
    ledger.go_back(bookmark)
    ledger.set_workers([0, 1, 2])
    assert ledger.begin(Share(2, 3), 2, [2]).position == 20
