"""Measures async work for an async test, on the test's own event loop, to which its fixtures may be bound."""

import asyncio
import inspect
from collections.abc import Callable, Generator
from typing import Any

from abreast.worker import waiting


class DeferredMeasurement:
    """What `benchmark(...)` returns for async work in an async test. The work is measured when this is awaited."""

    def __init__(self, measure: Callable[[], Any]) -> None:
        self._measure = measure
        self._has_started = False

    def __await__(self) -> Generator[Any, None, Any]:
        return self._measure_on_this_loop().__await__()

    def finish(self) -> None:
        """Measure the work now, if the test has not awaited it."""
        if not self._has_started:
            self._has_started = True
            self._measure()

    async def _measure_on_this_loop(self) -> Any:
        self._has_started = True
        # The worker blocks while it waits for requests, so it moves to a thread and hands the calls to the loop.
        with waiting.using_loop(asyncio.get_running_loop()):
            return await asyncio.to_thread(self._measure)


def is_async_work_in_async_test(function: Callable[..., Any], caller: Any) -> bool:
    """Return whether the test will await the result. `caller` is the frame that called the fixture."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return inspect.iscoroutinefunction(function) or _awaits_next(caller)


def _awaits_next(frame: Any) -> bool:
    """Return whether the frame awaits its current call. Nothing else shows this for `lambda: fetch()` in advance."""
    import dis

    following = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next(following).opname == "GET_AWAITABLE"
