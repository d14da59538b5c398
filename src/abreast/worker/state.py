"""Finds the state that a call can reach, and tells which of it the call changes.

State is a flat table of variables with paths such as `args[1].layers[0].keys`. Objects are split into their
attributes, so that a renamed or new attribute leaves all the others comparable. Plain data is one variable.
"""

import contextlib
import enum
import functools
import inspect
import io
import pickle
import re
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from abreast.common.libraries import is_library
from abreast.worker import inputs, objects, tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import StateChange, StateFact, StateScope

CONTAINERS = (list, tuple, deque, dict, set, frozenset)

# Past these limits a value is one variable, which keeps the table small.
_MAX_VARIABLES = 20_000
_MAX_ITEMS = 1_000
_MAX_DEPTH = 30

_SAMPLED_WEIGHTS = 1 << 14
"""A larger parameter is watched through this many of its values and torch's count of writes, which is much quicker."""
_SAMPLED_ROWS = 16
_KIND_DEPTH = 3

_DATA_LIBRARIES = {"numpy", "pandas", "polars", "pyarrow", "cupy", "jax", "jaxlib"}
_STANDARD_DATA_MODULES = {"array", "datetime", "decimal", "fractions", "pathlib", "uuid"}
_TEST_TOOLS = {"abreast", "_pytest", "pytest_benchmark", "pluggy"}
_MEMO_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)


class Variable(NamedTuple):
    value: Any  # for an object or a container that is split, only its outline
    kind: str
    scope: StateScope
    checksum: int
    tensor_checksums: Sequence[int] = ()  # of each tensor in it, with 0 for an argument that starts with zeros
    items: Sequence[Any] = ()  # of a list that is split


class _Place(NamedTuple):
    """A value that is still to be looked at."""

    path: str
    value: Any
    scope: StateScope
    depth: int = 0


class StateWatch:
    """Remembers the state of a work. Create it before the call."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.before = self.latest = variables(roots(work))

    def look(self, work: Work | None = None) -> tuple[dict[str, StateFact], dict[str, Any]]:
        """Return a fact about every variable, and the values of those that have changed since the start."""
        facts, values = {}, {}
        self.latest = variables(roots(work or self._work))
        for path, variable in self.latest.items():
            change = _change(self.before.get(path), variable)
            facts[path] = StateFact(change, variable.scope, variable.kind)
            if change != "none":
                values[path] = variable.value
        return facts, values


def _change(before: Variable | None, after: Variable) -> StateChange:
    if before is None or (before.value is None and after.value is not None):
        return "created"
    old_ids, new_ids = list(map(id, before.items)), list(map(id, after.items))
    is_reordered = old_ids != new_ids and sorted(old_ids) == sorted(new_ids)
    return "changed" if is_reordered or before.checksum != after.checksum else "none"


def observation(value: Any) -> StateFact:
    """Return the fact about a value that abreast has derived from the state."""
    return StateFact("returned", "private", _kind(value))


def roots(work: Work) -> dict[str, Any]:
    """Return the arguments, and under `fn` the object that is called and the values that the function is bound to."""
    bound = bound_values(work.fn)
    return inputs.named_arguments(work) | {f"fn{suffix}": value for suffix, value in bound.items()}


def bound_values(function: Any) -> dict[str, Any]:
    """Return a callable's own object under "", and what it closes over under names such as ".optimizer".

    Wrappers and the functions that it closes over add to the same table, so a new decorator changes no name.
    """
    values: dict[str, Any] = {}
    for name, value in _walk_bindings(function):
        if not _is_handle(value) or is_stream(value):
            while name in values:
                name += "_"
            values[name] = value
    return values


def cells(function: Any) -> list[Any]:
    """Return the cells of the closures that `bound_values` looks into, which a call can point at other values."""
    functions = [value for _, value in _walk_bindings(function) if _is_own_function(value)]
    return [cell for inner in functions for cell in inner.__closure__ or ()]


def _walk_bindings(function: Any) -> Iterator[tuple[str, Any]]:
    seen_ids = set()
    pending = deque([("", function)])
    while pending:
        name, value = pending.popleft()
        yield name, value
        if objects.is_function(value) and id(value) not in seen_ids:
            seen_ids.add(id(value))
            pending.extend(_bindings(name, value))


def _bindings(name: str, function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield name, function.func
        yield from ((f".args[{index}]", value) for index, value in enumerate(function.args))
        yield from ((f".{key}", value) for key, value in function.keywords.items())
    elif inspect.ismethod(function):
        yield from ((name, function.__self__), (name, function.__func__))
    elif inspect.isbuiltin(function):
        if function.__self__ is not None:
            yield name, function.__self__
    elif (wrapped := objects.attributes(function).get("__wrapped__")) is not None:
        yield name, wrapped
    if _is_own_function(function):
        yield from ((f".{variable}", value) for variable, value in _free_variables(function))


def _is_own_function(value: Any) -> bool:
    """Return whether this is a Python function of the project or of its benchmarks."""
    if not inspect.isfunction(value) or is_library(value.__code__.co_filename):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _TEST_TOOLS


def _free_variables(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield a function's closure and defaults, and the models and optimizers among the globals that it names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in cell_contents(cell))
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    for name in code.co_names:
        value = function.__globals__.get(name)
        if tensors.is_module(value) or is_optimizer(value) or _is_scheduler(value):
            yield name, value


def cell_contents(cell: Any) -> list[Any]:
    """Return the value of a closure's variable in a list, which is empty if it has none yet."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def is_optimizer(value: object) -> bool:
    return tensors.is_instance(value, "torch.optim", "Optimizer")


def _is_scheduler(value: object) -> bool:
    return tensors.is_instance(value, "torch.optim.lr_scheduler", "LRScheduler")


def is_stream(value: object) -> bool:
    return isinstance(value, io.IOBase)


def _library(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_handle(value: object) -> bool:
    """Return whether the value holds no data of the work's: it is code, a thread, a file or the like."""
    if type(value) in trees.SCALARS or isinstance(value, (*CONTAINERS, enum.Enum)) or tensors.is_module(value):
        return False
    if isinstance(value, (SimpleNamespace, bytearray, io.BytesIO, io.StringIO)) or _is_standard_holder(value):
        return False
    if isinstance(value, (type, ModuleType)) or objects.is_function(value) or _is_random_generator(value):
        return True
    library = _library(value)
    if library in sys.stdlib_module_names:
        return library not in _STANDARD_DATA_MODULES
    # A library's callable, such as a Triton kernel, keeps compiled code and statistics in its attributes.
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    return library in _TEST_TOOLS or (callable(value) and is_library(file))


def _is_standard_holder(value: object) -> bool:
    """Return whether this is one of the standard library's classes whose attributes hold the user's data."""
    return _library(value) == "collections" or _is_queue(value) or tensors.is_instance(value, "argparse", "Namespace")


def _is_queue(value: object) -> bool:
    return tensors.is_instance(value, "queue", "Queue") or tensors.is_instance(value, "asyncio", "Queue")


def is_custom_container(value: object) -> bool:
    """Return whether this is a subclass of a container that can have attributes beside its items."""
    has_dict = bool(type(value).__dictoffset__)
    return has_dict and isinstance(value, CONTAINERS) and _library(value) not in sys.stdlib_module_names


def _is_random_generator(value: object) -> bool:
    return str(type(value).__module__).startswith("numpy.random") or tensors.is_instance(value, "torch", "Generator")


def has_attributes(value: object) -> bool:
    """Return whether the value is an object whose state is in its attributes."""
    if type(value) in trees.SCALARS or isinstance(value, (*CONTAINERS, enum.Enum, str, int, float, io.IOBase)):
        return False
    if tensors.is_tensor(value) or trees.is_sparse(value) or _is_handle(value):
        return False
    if _library(value) in _DATA_LIBRARIES or _library(value) in _STANDARD_DATA_MODULES:
        return False
    return hasattr(type(value), "__slots__") or bool(type(value).__dictoffset__)


def variables(values: Mapping[str, Any]) -> dict[str, Variable]:
    """Return the variables in named values. An object that several paths reach is split under the first of them."""
    table: dict[str, Variable] = {}
    split: dict[int, Any] = {}  # The values are kept alive so that no id is reused.
    pending = [_Place(path, value, _root_scope(path, value)) for path, value in reversed(list(values.items()))]
    while pending:
        path, value, scope, depth = place = pending.pop()
        if id(value) in split or _is_handle(value):
            continue
        has_room = len(table) + len(pending) < _MAX_VARIABLES and depth < _MAX_DEPTH
        if has_room and is_custom_container(value):
            split[id(value)] = value
            pending += reversed(_attribute_places(place))
        if plain := _plain_variable(value, scope):
            table[path] = plain
        elif has_room and (has_attributes(value) or (_is_indexable(value) and len(value) <= _MAX_ITEMS)):
            split[id(value)] = value
            outline, children = _split(place)
            items = tuple(value) if isinstance(value, (list, deque)) else ()
            table[path] = Variable(outline, _kind(value), scope, hash(repr(outline)), items=items)
            pending += reversed(children)
        else:
            table[path] = Variable(value, _kind(value), scope, _Checksum("public").of(value))
            # A change to its objects' private attributes alone may be no more than a new cache.
            table[f"{path}, with its private attributes"] = Variable(value, "", "memo", _Checksum("all").of(value))
    return table


def _root_scope(path: str, value: Any) -> StateScope:
    if path.startswith(("args[", "kwargs[")):
        return "data"
    return _private_scope(path, value) if path.startswith("fn.") else "public"


def _private_scope(name: str, value: Any) -> StateScope:
    is_memo = isinstance(value, (dict, set)) and _MEMO_NAME.search(name) and "tensor" not in _kind(value)
    return "memo" if is_memo else "private"


def _is_indexable(value: object) -> bool:
    return isinstance(value, (list, tuple, deque, dict))


def _split(place: _Place) -> tuple[Any, list[_Place]]:
    """Return an outline of an object or a container, and the places inside it."""
    path, value, scope, depth = place
    if _is_indexable(value):
        items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
        keys = [key if type(key) in trees.SCALARS else f"key {index}" for index, key in enumerate(items)]
        children = [
            _Place(f"{path}[{key!r}]", item, scope, depth + 1) for key, item in zip(keys, items.values(), strict=True)
        ]
        return sorted(keys, key=repr) if isinstance(value, dict) else f"{len(keys)} items", children
    return "an object", _attribute_places(place)


def _attribute_places(place: _Place) -> list[_Place]:
    path, value, scope, depth = place
    if scope == "data" and trees.record_fields(value) is None:
        scope = "public"
    if _is_queue(value) and threading.active_count() > 1:  # What it holds depends on when another thread has run.
        scope = "memo"
    children = []
    for name, part in _attributes(value).items():
        is_private = name.startswith(("_", "state[") if is_optimizer(value) else "_") or scope == "private"
        part_scope = _private_scope(name, part) if is_private and scope != "memo" else scope
        children.append(_Place(f"{path}.{name}", part, part_scope, depth + 1))
    return children


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that are state, in an order that does not depend on when they were set."""
    if tensors.is_module(value):
        return _module_attributes(value)
    cls = type(value)
    names = {
        name: part
        for name, part in objects.attributes(value).items()
        if isinstance(name, str) and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    if _is_queue(value):
        return {"queue": names.get("queue", names.get("_queue"))}
    if is_optimizer(value):
        names = _optimizer_attributes(value, names)
    return dict(sorted(names.items(), key=lambda item: (item[0].startswith("_"), item[0])))


def _module_attributes(module: Any) -> dict[str, Any]:
    module = module._modules.get("_orig_mod", module)  # `torch.compile` wraps a module.
    own = {name: part for name, part in vars(module).items() if name not in _module_bookkeeping()}
    return {**module._parameters, **module._buffers, **module._modules, **dict(sorted(own.items()))}


@functools.cache
def _module_bookkeeping() -> set[str]:
    return {name for name in vars(sys.modules["torch"].nn.Module()) if name.startswith("_")}


def _optimizer_attributes(optimizer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's options and state one by one, so that only those that a call changes are compared."""
    left_out = ("defaults", "state", "param_groups", "_optimizer_", "_opt_called", "_zero_grad_", "_warned_")
    parts = {name: part for name, part in attributes.items() if not name.startswith(left_out)}
    groups = optimizer.param_groups
    for index, group in enumerate(groups):
        parts |= {f"param_groups[{index}][{key!r}]": _as_float(part) for key, part in group.items() if key != "params"}
    for index, weight in enumerate(weight for group in groups for weight in group["params"]):
        parts[f"weights[{index}]"] = weight
        parts |= {f"state[{index}][{key!r}]": part for key, part in optimizer.state.get(weight, {}).items()}
    return parts


def _as_float(rate: Any) -> Any:
    return float(rate) if tensors.is_torch(rate) and rate.numel() == 1 else rate


def _comparable(value: Any) -> Any:
    """Return the value without its container's class, which is the work's own choice."""
    if isinstance(value, (io.BytesIO, io.StringIO)):
        return None if value.closed else value.getvalue()
    if isinstance(value, (tuple, deque)):
        return list(value)
    return dict(value) if isinstance(value, dict) and type(value) is not dict else value


def _kind(value: Any, depth: int = 0) -> str:
    """Describe how a value is represented, as in `list of dict of float`."""
    if tensors.is_tensor(value):
        return "tensor" if depth or (tensors.is_torch(value) and value.is_nested) else f"tensor {_shape(value)}"
    if not isinstance(value, CONTAINERS):
        return "object" if has_attributes(value) else type(value).__name__
    name = "dict" if isinstance(value, dict) else "set" if isinstance(value, (set, frozenset)) else "list"
    if depth >= _KIND_DEPTH or not value or name == "set":
        return name
    first = next(iter(value.values() if isinstance(value, dict) else value))
    return f"{name} of {_kind(first, depth + 1)}"


def _shape(tensor: Any) -> list[int]:
    return [] if tensors.is_uninitialised(tensor) else list(tensor.shape)


def _plain_variable(value: Any, scope: StateScope) -> Variable | None:
    """Return the variable for plain data, and None for a value that is or holds an object with attributes."""
    if type(value) in trees.SCALARS:
        return Variable(value, type(value).__name__, scope, zlib.crc32(pickle.dumps(value)))
    checksum = _Checksum("none", finds_zeros=scope == "data")
    try:
        total = checksum.of(value)
    except _FoundObject:
        return None
    return Variable(_comparable(value), _kind(value), scope, total, checksum.tensor_checksums)


class _FoundObject(Exception):
    pass


class _Checksum(pickle.Pickler):
    """Lets pickle walk the builtin containers, which is far quicker than Python code. It holds in one process only."""

    def __init__(self, attributes: Literal["none", "public", "all"], finds_zeros: bool = False) -> None:
        """`attributes` says which ones of an object count. With "none", meeting an object raises `_FoundObject`."""
        super().__init__(SimpleNamespace(write=self._write), protocol=4)
        self.tensor_checksums: list[int] = []
        self._attributes = attributes
        self._finds_zeros = finds_zeros
        self._total = 0
        self._root: Any = None

    def of(self, value: Any) -> int:
        self._root = value
        try:
            self.dump(value)
        except RecursionError:
            return trees.checksum(value)
        return self._total

    def _write(self, data: bytes) -> None:
        self._total = zlib.crc32(data, self._total)

    def reducer_override(self, value: Any) -> Any:
        if value is list or value is str:  # The reductions below use these.
            return NotImplemented
        if isinstance(value, CONTAINERS):
            if self._attributes == "none" and value is not self._root and is_custom_container(value):
                raise _FoundObject
            return list, (), None, iter(list(value.items() if isinstance(value, dict) else value))
        if _is_handle(value):
            return str, (type(value).__name__,)
        if not has_attributes(value):
            checksum = _data_checksum(value)
            if tensors.is_tensor(value):
                self.tensor_checksums.append(0 if self._finds_zeros and _starts_with_zeros(value) else checksum)
            return str, (checksum,)
        if self._attributes == "none":
            raise _FoundObject
        items = _attributes(value).items()
        return list, (), None, (item for item in items if self._attributes == "all" or not item[0].startswith("_"))


def _starts_with_zeros(tensor: Any) -> bool:
    with contextlib.suppress(Exception):  # The tensor is of an unusual kind.
        return not tensor[(slice(_SAMPLED_ROWS),) * tensor.ndim].any()
    return False


def _data_checksum(value: Any) -> int:
    if not tensors.is_instance(value, "torch.nn", "Parameter") or tensors.is_uninitialised(value):
        return trees.checksum(_comparable(value))
    if value.numel() <= _SAMPLED_WEIGHTS or value.is_sparse or value.is_inference():
        return trees.checksum(value)
    stride = (value.numel() // _SAMPLED_WEIGHTS) | 1  # An even stride would stay in the same few columns.
    return trees.checksum([value._version, value.detach().reshape(-1)[::stride]])
