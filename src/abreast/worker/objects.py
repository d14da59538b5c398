"""Takes any Python object apart, one level deep, by the protocol that pickle and `copy` use."""

import array
import contextlib
import copyreg
import dataclasses
import enum
import functools
import inspect
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, MappingView, Set
from typing import Any

from abreast.worker.nodes import VALUES, Attribute, Fields, Items

_PICKLE_PROTOCOL = 4  # The next one may return buffers in place of bytes.
_NUMBERS: tuple[type[Any], ...] = (int, float, complex)
_SEQUENCES: tuple[type[Any], ...] = (list, tuple, deque, range, array.array, MappingView)
_MODULES_COMPARED_AS_TEXT = {"decimal", "fractions", "ipaddress", "pathlib", "uuid"}
_LOCKS = {"lock", "RLock"}
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


def attributes(value: Any) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and its slots, without running any of its code."""
    by_name: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        by_name.update(object.__getattribute__(value, "__dict__"))
    cls: type = type(value)
    for name, slot in _slots(cls):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            by_name[name] = slot.__get__(value)
    return by_name


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def is_function(value: object) -> bool:
    """Return whether the value is a function, or a wrapper around one such as `functools.cache` makes."""
    if isinstance(value, _FUNCTIONS):
        return True
    return callable(value) and not isinstance(value, type) and "__wrapped__" in attributes(value)


def take_apart(value: Any) -> Items | Fields:
    """Return the value's class and its parts, which are not copied. It may raise anything if they cannot be read."""
    cls = type(value)
    kind = cls.__name__
    if isinstance(value, enum.Enum):
        return Fields(kind, {"name": value.name, "value": value.value}, "object")
    if isinstance(value, (type, types.ModuleType)):
        return Fields("class" if isinstance(value, type) else "module", {"name": value.__name__}, "object")
    if is_function(value):
        return _function(value)
    if isinstance(value, Mapping):
        return _mapping(value)
    if (contents := builtin_contents(value)) is not None:
        state = _without_derived(cls, attributes(value))
        if isinstance(value, deque) and value.maxlen is not None:
            state["maxlen"] = value.maxlen
        if isinstance(contents, Items) and not state:
            return contents
        if isinstance(value, Set):
            contents = frozenset(value)  # It is put in order when it is copied.
        return Fields(kind, {VALUES: contents, **{Attribute(name): part for name, part in state.items()}})
    if cls.__module__ == "_thread" and kind in _LOCKS:  # A lock holds no data.
        return Fields(kind, {}, "object")
    if isinstance(value, weakref.ref):
        return Fields("weak reference", {"target": value()}, "object")
    if hasattr(cls, "__pydantic_validator__"):
        state = attributes(value)
        extras = [state.get(name) or {} for name in ("__pydantic_extra__", "__pydantic_private__")]
        return Fields(kind, _without_derived(cls, {**vars(value), **extras[0], **extras[1]}), "object")
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return Fields(kind, _without_derived(cls, attributes(value)), "object")
    return Fields(kind, _without_derived(cls, _pickled_parts(value)), "object")


def builtin_contents(value: Any) -> Any:
    """Return what a value holds as a builtin collection, number or text, and None if it is none of those."""
    cls = type(value)
    if isinstance(value, _SEQUENCES):
        names = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)
        is_named = isinstance(value, tuple) and names
        return Items(f"{cls.__name__}({', '.join(names or ())})" if is_named else cls.__name__, value)
    if isinstance(value, Set):
        return Items(cls.__name__, value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(memoryview(value))
    if isinstance(value, str):
        return "".join(value)  # `str()` would call a subclass's own `__str__`.
    for number in _NUMBERS:
        if isinstance(value, number):
            return number(value)
    return None


def as_text(value: Any) -> str | None:
    """Return the text that stands for a date, a path or the like, and None for any other value."""
    library = type(value).__module__.partition(".")[0]
    if library == "datetime":
        return repr(value)  # `str()` would leave out the name of the time zone.
    return str(value) if library in _MODULES_COMPARED_AS_TEXT and not isinstance(value, enum.Enum) else None


def _mapping(mapping: Mapping[Any, Any]) -> Fields:
    items = dict(mapping.items())
    item_ids = set(map(id, items.values()))
    for name, part in _without_derived(type(mapping), attributes(mapping)).items():
        is_storage = isinstance(part, Mapping) and len(part) == len(mapping)
        # Some mappings, such as the outputs of Hugging Face's models, repeat each item as an attribute.
        if part is not None and not is_storage and not (name in items and id(part) in item_ids):
            items[Attribute(name)] = part
    if isinstance(mapping, defaultdict) and isinstance(mapping.default_factory, type):
        items[Attribute("default_factory")] = mapping.default_factory
    return Fields(type(mapping).__name__, items, "ordered" if isinstance(mapping, OrderedDict) else "container")


def _function(function: Any) -> Fields:
    """Return a function's name and the values that it is bound to. Its code is under test, and is not data."""
    if isinstance(function, functools.partial):
        return Fields(
            "partial", {"func": function.func, "args": function.args, "keywords": function.keywords}, "object"
        )
    parts: dict[str, Any] = {"name": getattr(function, "__name__", type(function).__name__)}
    if inspect.ismethod(function):
        parts["_self"] = function.__self__
    elif inspect.isfunction(function):
        defaults = {"_default arguments": function.__defaults__, "_default keywords": function.__kwdefaults__}
        parts |= {name: values for name, values in defaults.items() if values}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts[f"_{name}"] = cell.cell_contents
    return Fields("function", parts, "function")


def _pickled_parts(value: Any) -> dict[Any, Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # It is a constant of its module, such as torch.float32.
        return {"name": reduced}
    padded: list[Any] = [*reduced, None, None, None]
    _, arguments, state, items, pairs = padded[:5]

    parts: dict[Any, Any] = {}
    if arguments := [argument for argument in arguments if argument is not type(value)]:
        parts["pickled arguments"] = arguments
    has_slots = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    if has_slots and (state[0] is None or type(state[0]) is dict):
        state = {**(state[0] or {}), **state[1]}
    if isinstance(state, dict):
        parts.update(state)
    elif state is not None:
        parts["pickled state"] = state
    if items is not None:
        parts["pickled items"] = list(items)
    if pairs is not None:
        parts["pickled pairs"] = dict(pairs)
    return parts


def _without_derived(cls: type, state: dict[Any, Any]) -> dict[Any, Any]:
    derived = _derived_names(cls)
    return {name: part for name, part in state.items() if name not in derived}


@functools.lru_cache(maxsize=1024)
def _derived_names(cls: type) -> set[str]:
    """Return the attributes that a class itself declares to be no part of its value."""
    names = {"__orig_class__"}  # `Box[int]()` has it, and `Box()` does not.
    for base in cls.__mro__:
        names |= {name for name, member in vars(base).items() if isinstance(member, functools.cached_property)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls) if not field.compare}
    return names | {field.name for field in getattr(cls, "__attrs_attrs__", ()) if not field.eq}
