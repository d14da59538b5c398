"""The same work on both sides, so that any difference is the machine's. `abreast machine` runs this."""

from collections.abc import Callable

import abreast

_TWICE = {"side": ["one", "other"]}


@abreast.benchmark(variants=_TWICE)
def computing(side: str) -> Callable[[], object]:
    return lambda: len(sorted(str(number * number) for number in range(2000)))


@abreast.benchmark(variants=_TWICE)
def copying(side: str) -> Callable[[], object]:
    source, target = bytearray(b"x" * (1 << 24)), memoryview(bytearray(1 << 24))
    return lambda: target.__setitem__(slice(None), source)
