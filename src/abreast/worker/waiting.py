"""Waits for work that returns before it has finished: coroutines, futures, JAX and GPU kernels."""

import sys
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from abreast.worker import inputs, tensors

Wait = Callable[[Any], object]


@cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def finish(awaitable: Awaitable[Any]) -> Any:
    """Await on the one loop that set-up and work share."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's loop holds this thread
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(_event_loop().run_until_complete, awaitable).result()
    return _event_loop().run_until_complete(awaitable)


def _futures(result: Any) -> list[Any]:
    found = inputs.walk(result) if "concurrent.futures" in sys.modules else ()
    return [part for _, part in found if tensors.is_a(part, "concurrent.futures", "Future")]


def jax_arrays() -> list[Any]:
    return sys.modules["jax"].live_arrays() if "jax" in sys.modules else []


def waits_for(result: Any, arrays_before: set[int]) -> list[Wait]:
    """What must follow each call of work that gave this result, so that the clock stops when it is done."""
    waits: list[Wait] = []
    if _futures(result):
        waits.append(lambda returned: [future.result() for future in _futures(returned)])
    if tensors.is_jax(result):
        waits.append(lambda array: array.block_until_ready())
    elif made := {id(array) for array in jax_arrays()} - arrays_before:
        jax = sys.modules["jax"]
        if made <= {id(leaf) for leaf in jax.tree_util.tree_leaves(result)}:
            waits.append(jax.block_until_ready)
        else:  # the work keeps its arrays somewhere else
            waits.append(lambda _: jax.block_until_ready(jax_arrays()))
    return waits + device_waits()


def device_waits() -> list[Wait]:
    waits: list[Wait] = []
    torch = sys.modules.get("torch")
    for backend in (getattr(torch, name, None) for name in ("cuda", "xpu")):
        if backend and backend.is_initialized():
            # Only the devices in use: touching another would create a context on it.
            used = [index for index in range(backend.device_count()) if backend.memory_reserved(index)]
            waits += [_ignoring(backend.synchronize, index) for index in used or [backend.current_device()]]
    if torch and sys.platform == "darwin" and torch.backends.mps.is_available():
        waits.append(_ignoring(torch.mps.synchronize))
    if (cupy := sys.modules.get("cupy")) and cupy.get_default_memory_pool().total_bytes():
        waits.append(_ignoring(cupy.cuda.runtime.deviceSynchronize))
    return waits


def drain(arguments: Any) -> None:
    """Let what set-up has started finish before a clock starts."""
    for wait in device_waits():
        wait(None)
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready([p for _, p in inputs.walk(arguments) if tensors.is_jax(p)])


def _ignoring(function: Callable[..., object], *args: object) -> Wait:
    return lambda _: function(*args)
