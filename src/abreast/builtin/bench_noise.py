"""The suite that `abreast machine` runs. Both variants do the same work, so any difference is the machine's noise."""

from collections.abc import Callable

import abreast

_EQUAL_VARIANTS = {"side": ["first", "second"]}
_COPY_BYTES = 16 << 20  # This is more than a core's own caches hold.


@abreast.benchmark(variants=_EQUAL_VARIANTS)
def computing(side: str) -> Callable[[], object]:
    return lambda: len(sorted(str(number * number) for number in range(2000)))


@abreast.benchmark(variants=_EQUAL_VARIANTS)
def copying(side: str) -> Callable[[], object]:
    source = bytearray(b"x" * _COPY_BYTES)
    target = memoryview(bytearray(_COPY_BYTES))
    return lambda: target.__setitem__(slice(None), source)
