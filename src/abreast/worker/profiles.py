"""Measures where some calls spend their time, by Python function and by torch operator."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from abreast.common.libraries import is_library
from abreast.worker.protocol import ProfileTimes

_ABREAST_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<abreast")
# Time goes to the innermost function of the highest rank, so the project's functions get that of their libraries.
_ABREAST_RANK, _LIBRARY_RANK, _PROJECT_RANK = range(3)


class _Function(NamedTuple):
    name: str
    rank: int


def profile(make_calls: Callable[[], object]) -> ProfileTimes:
    """Return the seconds by function and by operator. `make_calls` runs once for each of the two."""
    times = {("function", name): seconds for name, seconds in _function_times(make_calls).items()}
    torch = sys.modules.get("torch")
    if torch and not torch.autograd._profiler_enabled():
        times |= {("operator", name): seconds for name, seconds in _operator_times(torch, make_calls).items()}
    return times


@cache
def _describe(code: CodeType, file: str) -> _Function:
    """`file` is part of the cache's key, because equal code in two files compares equal."""
    name = getattr(code, "co_qualname", code.co_name)
    while name.endswith(("comp>", "<genexpr>")) and ".<locals>." in name:  # A comprehension is part of its function.
        name = name.rpartition(".<locals>.")[0]
    if file.startswith(_ABREAST_FILES):
        rank = _ABREAST_RANK
    elif is_library(file):
        rank = _LIBRARY_RANK
    else:
        rank = _PROJECT_RANK
    return _Function(f"{name} ({os.path.basename(file)})", rank)


def _function_times(make_calls: Callable[[], object]) -> dict[str, float]:
    """Return the seconds by function. A library's time goes to its caller in the project, where a change would be."""
    times: defaultdict[str, float] = defaultdict(float)
    stack = [_Function("", _ABREAST_RANK)]  # for each open frame, the function that gets its time
    clock = time.perf_counter
    last_event = clock()

    def on_event(frame: FrameType, event: str, _: object) -> None:
        nonlocal last_event
        current = stack[-1]
        times[current.name] += clock() - last_event
        if event == "call":
            called = _describe(frame.f_code, frame.f_code.co_filename)
            stack.append(called if called.rank >= max(current.rank, _LIBRARY_RANK) else current)
        elif event == "return" and len(stack) > 1:
            stack.pop()
        last_event = clock()

    sys.setprofile(on_event)
    try:
        make_calls()
    finally:
        sys.setprofile(None)
    return {name: seconds for name, seconds in times.items() if name}


def _operator_times(torch: Any, make_calls: Callable[[], object]) -> dict[str, float]:
    """Return each operator's seconds, with its GPU kernels and without the operators that it calls."""
    with torch.autograd.profiler.profile(use_device="cuda" if torch.cuda.is_initialized() else None) as profiler:
        make_calls()
    # An operator has a name such as `aten::add`. The other events are kernels and autograd's own steps.
    operators = [event for event in profiler.key_averages() if "::" in event.key and " " not in event.key]
    return {event.key: (event.self_cpu_time_total + event.self_device_time_total) / 1e6 for event in operators}
