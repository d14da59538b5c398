"""Waits for work that returns before it has finished: coroutines, futures, JAX and GPU kernels."""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from typing import Any

from abreast.worker import gpu, inputs, tensors

Wait = Callable[[Any], object]
"""A function that takes the result of a call, and returns once that call's work has finished."""
_lent_loops: list[Any] = []


@cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


@contextlib.contextmanager
def using_loop(loop: Any) -> Iterator[None]:
    """Within this context, await on a loop that is running in another thread, such as an async test's."""
    _lent_loops.append(loop)
    try:
        yield
    finally:
        _lent_loops.pop()


def run_awaitable(awaitable: Awaitable[Any]) -> Any:
    """Await on the one event loop that the set-up and the work share, and return the result."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def finish() -> Any:
        return await awaitable

    if _lent_loops:
        return asyncio.run_coroutine_threadsafe(finish(), _lent_loops[-1]).result()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # Another loop, such as a notebook's, is running in this thread.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(_event_loop().run_until_complete, awaitable).result()
    return _event_loop().run_until_complete(awaitable)


def jax_arrays() -> list[Any]:
    """Return all the JAX arrays that exist in this process."""
    return sys.modules["jax"].live_arrays() if "jax" in sys.modules else []


def waits_for(result: Any, old_array_ids: set[int]) -> list[Wait]:
    """Return what must follow each call of work that gave this result, so that the clock stops when it is done."""
    waits: list[Wait] = []
    if _futures_in(result):
        waits.append(_wait_for_futures)
    if jax_wait := _jax_wait(result, old_array_ids):
        waits.append(jax_wait)
    return waits + _device_waits()


def wait_for_devices() -> None:
    for wait in _device_waits():
        wait(None)


def wait_for_setup(arguments: Any) -> None:
    """Wait for the computations that a set-up has started, so that they are not timed as part of a call."""
    wait_for_devices()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready([part for _, part in inputs.walk(arguments) if tensors.is_jax(part)])


def _futures_in(result: Any) -> list[Any]:
    if "concurrent.futures" not in sys.modules:
        return []
    return [part for _, part in inputs.walk(result) if tensors.is_instance(part, "concurrent.futures", "Future")]


def _wait_for_futures(result: Any) -> None:
    for future in _futures_in(result):
        future.result()


def _jax_wait(result: Any, old_array_ids: set[int]) -> Wait | None:
    """Return the cheapest wait that covers all the JAX arrays that the call made, or None if it made none."""
    if tensors.is_jax(result):
        return lambda array: array.block_until_ready()
    new_array_ids = set(map(id, jax_arrays())) - old_array_ids
    if not new_array_ids:
        return None
    jax = sys.modules["jax"]
    if new_array_ids <= set(map(id, jax.tree_util.tree_leaves(result))):
        wait_for_result: Wait = jax.block_until_ready
        return wait_for_result
    return lambda _: jax.block_until_ready(jax_arrays())  # The work keeps its arrays somewhere else.


def _device_waits() -> list[Wait]:
    """Return a wait for each device that torch or CuPy is using."""
    waits: list[Wait] = []
    torch = sys.modules.get("torch")
    for name in ("cuda", "xpu"):
        backend: Any = getattr(torch, name, None)
        waits += [_as_wait(backend.synchronize, index) for index in gpu.devices_in_use(backend)]
    if torch and gpu.uses_mps():
        waits.append(_as_wait(torch.mps.synchronize))
    cupy = sys.modules.get("cupy")
    if cupy and cupy.get_default_memory_pool().total_bytes():
        waits.append(_as_wait(cupy.cuda.runtime.deviceSynchronize))
    return waits


def _as_wait(function: Callable[..., object], *args: object) -> Wait:
    return lambda _: function(*args)
