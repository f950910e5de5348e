"""Reading what an `lru_cache` holds."""

import functools

import pytest

from onnxconform.isolation.caches import entries_of


def arguments(*args, **keywords):
    return {args: tuple(keywords.items())}


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 16])
def test_the_calls_that_a_cache_remembers(maxsize, typed):
    calls = [((), ()), ((1,), ()), (("a",), ()), (((1, 2),), ()), ((1, 2.0), (("b", 3), ("a", 4)))]
    calls.append(((), (("a", None),)))
    cached = functools.lru_cache(maxsize, typed)(arguments)
    for args, keywords in calls:
        cached(*args, **dict(keywords))
    assert entries_of(cached) == [(call, {call[0]: call[1]}) for call in calls]
    assert cached.cache_info().misses == len(calls)
