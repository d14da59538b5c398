"""`abreast.Session`, which a backend returns when it has loaded a model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Session(NamedTuple):
    """A model that a backend has loaded, as the functions that run it."""

    bind: Callable[[Sequence[Any]], Callable[[], Any]]
    """Puts a batch of numpy arrays on the device, and returns the call that is timed."""
    fetch: Callable[[Any], Sequence[Any]] = list
    """Turns that call's result into numpy arrays, in the order of the model's outputs."""
    read_back: Callable[[Any], dict[str, Any]] = lambda _: {}
    """Takes a result, and returns what the runtime says it used: `device`, `provider`, `precision` and `threads`."""
    restore: Callable[[], object] | None = None
    """Puts back the inputs that were last bound, in a runtime where a model can overwrite them."""
