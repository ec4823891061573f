"""The benchmarks' timer takes enough rounds, on a simulated clock."""

import itertools
from types import SimpleNamespace

import pytest

from harness import timing


@pytest.fixture
def time_candidate(monkeypatch):
    """Return a function that times a candidate with these durations, and counts its calls."""
    clock = SimpleNamespace(seconds=0.0, call_count=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    def time_durations(durations, **options):
        def advance_clock():
            clock.seconds += next(durations)
            clock.call_count += 1

        medians = timing.time_interleaved({"candidate": advance_clock}, warm=True, **options)
        return medians["candidate"], clock.call_count

    return time_durations


def test_timeout_does_not_reduce_the_minimum_rounds(time_candidate):
    assert time_candidate(itertools.repeat(60), rounds=5, timeout=1) == (60, 5)


def test_rounds_continue_until_the_median_is_stable(time_candidate):
    durations = itertools.chain([1, 3, 5, 7, 9], itertools.repeat(5))
    assert time_candidate(durations, rounds=5, timeout=1000) == (5, 9)


def test_timeout_stops_an_unstable_timing(time_candidate):
    assert time_candidate(itertools.cycle([1, 2, 3]), rounds=5, timeout=17) == (2, 9)
