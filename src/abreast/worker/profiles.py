"""Where some calls spend their time: by Python function, and by torch operator."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

from abreast.common.libraries import is_library

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<abreast")


def take(calls: Callable[[], object]) -> dict[tuple[str, str], float]:
    """Seconds by kind and name. The calls are made once for each kind."""
    found = {("function", name): seconds for name, seconds in _functions(calls).items()}
    if (torch := sys.modules.get("torch")) and not torch.autograd._profiler_enabled():
        found |= {("operator", name): seconds for name, seconds in _operators(torch, calls).items()}
    return found


@cache
def _about(code: CodeType, file: str) -> tuple[str, int]:
    """Its name, and its claim to time: 2 for the project's code, 1 for a library's and 0 for abreast's."""
    owner = getattr(code, "co_qualname", code.co_name)
    while owner.endswith(("comp>", "<genexpr>")) and ".<locals>." in owner:
        owner = owner.rpartition(".<locals>.")[0]
    return f"{owner} ({os.path.basename(file)})", 0 if file.startswith(_OURS) else 1 if is_library(file) else 2


def _functions(calls: Callable[[], object]) -> dict[str, float]:
    """Time in a library goes to the innermost of the project's functions, which is where a change would be."""
    spent: defaultdict[str, float] = defaultdict(float)
    stack, clock = [("", 0)], time.perf_counter
    last = clock()

    def watch(frame: FrameType, event: str, _: object) -> None:
        nonlocal last
        spent[stack[-1][0]] += clock() - last
        if event == "call":
            own = _about(frame.f_code, frame.f_code.co_filename)
            stack.append(own if own[1] >= max(stack[-1][1], 1) else stack[-1])
        elif event == "return" and len(stack) > 1:
            stack.pop()
        last = clock()

    sys.setprofile(watch)
    try:
        calls()
    finally:
        sys.setprofile(None)
    return {name: seconds for name, seconds in spent.items() if name}


def _operators(torch: Any, calls: Callable[[], object]) -> dict[str, float]:
    """Without the operators that each one calls. On a GPU, with its kernels."""
    with torch.autograd.profiler.profile(use_device="cuda" if torch.cuda.is_initialized() else None) as profile:
        calls()
    events = [event for event in profile.key_averages() if "::" in event.key and " " not in event.key]
    return {event.key: (event.self_cpu_time_total + event.self_device_time_total) / 1e6 for event in events}
