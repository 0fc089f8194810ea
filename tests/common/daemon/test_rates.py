from fleetprof.daemon.backoff import Backoff
from fleetprof.daemon.bucket import Bucket, Buckets


def test_a_bucket_gives_its_burst_and_then_its_rate():
    bucket = Bucket(rate_per_s=0.5, burst=3)
    assert bucket.is_full(0)
    assert [bucket.take(100) for _ in range(4)] == [True, True, True, False]
    assert [bucket.take(now_s) for now_s in (101, 102, 103, 104)] == [False, True, False, True]
    assert not bucket.is_full(109) and bucket.is_full(110)


def test_what_is_borrowed_is_paid_back_at_the_rate():
    bucket = Bucket(rate_per_s=2, burst=10)
    assert bucket.borrow(4, 50) == 0
    assert bucket.borrow(16, 50) == 5
    assert (bucket.holds_at_s(), bucket.holds_at_s(4)) == (55, 57)


def test_the_least_recently_used_key_is_forgotten():
    buckets = Buckets(rate_per_s=1, burst=1, max_keys=2)
    assert [buckets[key].take(0) for key in "abacab"] == [True, True, False, True, False, True]


def test_a_backoff_doubles_to_its_limit_and_starts_again():
    backoff = Backoff(1, 5, jitter=False)
    assert [backoff.fail(100) for _ in range(5)] == [1, 2, 4, 5, 5]
    assert backoff.is_waiting(104.9) and not backoff.is_waiting(105)
    backoff.reset()
    assert (backoff.failures, backoff.is_waiting(0), backoff.fail()) == (0, False, 1)


def test_jitter_cuts_a_wait_by_up_to_half():
    waits_s = [Backoff(8, 60).fail() for _ in range(200)]
    assert 4 <= min(waits_s) < 5 and 7 < max(waits_s) <= 8
