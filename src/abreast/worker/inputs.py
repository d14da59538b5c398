"""Names a work's explicit arguments, looks inside them, and replaces their data with the baseline's."""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from abreast.worker import tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Opaque, SharedInputs, Tensor, Tree, receive, send

# A shorter list or text is a setting rather than data. Each side keeps its own, since it may be the change under test.
_MIN_DATA_ITEMS = 16
_MIN_DATA_CHARACTERS = 256
_MAX_PATH_LENGTH = 4096  # PATH_MAX
_MIN_MASK_SIDE = 4


def named_arguments(work: Work) -> dict[str, Any]:
    """Return the arguments under names such as `args[0]`. A torch module that is called is included, as `fn`."""
    arguments = {f"args[{index}]": value for index, value in enumerate(work.args)}
    arguments |= {f"kwargs[{name!r}]": value for name, value in work.kwargs.items()}
    called_object = getattr(work.fn, "__self__", work.fn)
    if tensors.is_module(called_object):
        arguments["fn"] = called_object
    return arguments


def replace_arguments(work: Work, changes: dict[str, Any]) -> Work:
    """Return the work with new values for the arguments that `changes` names."""
    values = list((named_arguments(work) | changes).values())
    kwargs = dict(zip(work.kwargs, values[len(work.args) :], strict=False))
    return dataclasses.replace(work, args=values[: len(work.args)], kwargs=kwargs)


def argument_parts(work: Work) -> list[tuple[str, Any]]:
    """Return each container, tensor or object in the work's arguments, with its path."""
    return [part for name, value in named_arguments(work).items() for part in walk(value, name)]


def walk(value: Any, path: str = "", private: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the value and each container, tensor or object inside it, once, with its path."""
    visited_ids = set()
    stack = [(path, value, 0)]
    while stack:
        path, value, depth = stack.pop()
        if type(value) in trees.SCALARS or id(value) in visited_ids or depth > trees.MAX_DEPTH:
            continue
        visited_ids.add(id(value))
        yield path, value
        children = [item for item in _children(value, private).items() if type(item[1]) not in trees.SCALARS]
        stack += [(f"{path}[{trees.stable_key(name)!r}]", child, depth + 1) for name, child in reversed(children)]


def _children(value: Any, private: bool) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, deque)):
        if set(map(type, value)) <= trees.SCALARS:  # This saves enumerating a long list of numbers.
            return {}
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return trees.record_fields(value, private) or {}


def set_fields(record: object, values: dict[str, Any]) -> None:
    """Set the fields of a record, even of a frozen one."""
    for name, value in values.items():
        object.__setattr__(record, name, value)


def share(work: Work, sharing: SharedInputs) -> Work:
    """Return the work with the baseline's inputs. The baseline comes first, finds no file, and writes its own."""
    arguments = named_arguments(work)
    if not os.path.exists(sharing.path):
        with open(sharing.path, "wb") as file:
            send(file, trees.TreeCopier(modules=True).copy(arguments))
        return work
    with open(sharing.path, "rb") as file:
        baseline = receive(file)

    deterministic = [value for name, value in arguments.items() if name not in sharing.random]
    seeded_ids = {id(part) for _, part in walk(deterministic)}
    modules = [part for _, part in argument_parts(work) if tensors.is_module(part)]
    with keeping_computed_buffers(modules, is_seeded=lambda module: id(module) in seeded_ids):
        names = arguments.keys() & baseline
        shared = {name: adopt(arguments[name], baseline[name], name in sharing.random) for name in names}
    return replace_arguments(work, shared)


@contextlib.contextmanager
def keeping_computed_buffers(modules: list[Any], is_seeded: Callable[[Any], bool]) -> Iterator[None]:
    """Let the block give the modules other weights, but not replace the buffers that the code under test computes.

    Those are the attention masks, and all the buffers of a seeded module whose parameters were equal already.
    """
    checksums = [_parameter_checksum(module) for module in modules]
    saved = [
        [(buffer, _is_attention_mask(buffer), tensors.save_contents(buffer)) for buffer in module.buffers()]
        for module in modules
    ]
    yield
    for module, checksum, buffers in zip(modules, checksums, saved, strict=True):
        keeps_all = bool(buffers) and is_seeded(module) and checksum == _parameter_checksum(module)
        for buffer, was_mask, restore in buffers:
            if restore and (keeps_all or was_mask or _is_attention_mask(buffer)):
                restore()


def _is_attention_mask(buffer: Any) -> bool:
    """Return whether each diagonal holds one value, as in a causal mask, a window or ALiBi, and never by chance."""
    with contextlib.suppress(RuntimeError, ValueError):  # The buffer is sparse, or has no data.
        if buffer.ndim >= 2 and min(buffer.shape[-2:]) >= _MIN_MASK_SIDE:
            return bool(buffer[..., 1:, 1:].equal(buffer[..., :-1, :-1]) and (buffer != buffer[..., :1, :1]).any())
    return False


def _parameter_checksum(module: Any) -> int:
    return trees.checksum(list(module.parameters()))


def adopt(value: Any, source: Tree, is_random: bool) -> Any:
    """Return `value` with the data of `source`, which is written in place where possible.

    Paths and small settings are left as they are. `is_random` says that the value differs between two set-ups of the
    same code, so that even a small one is data.
    """
    if tensors.is_tensor(value):
        return tensors.refill(value, source) if isinstance(source, Tensor) else value
    if isinstance(source, (Tensor, Opaque)):
        return value
    if tensors.is_module(value) and isinstance(source, dict):
        adopt(tensors.weights(value), source, is_random)
        return value
    if isinstance(value, (str, bytes, bytearray)):
        return _adopt_text(value, source, is_random)
    if type(value) in trees.SCALARS:
        # A random integer is more likely a port or a handle than data.
        return source if is_random and type(value) is float and type(source) is float else value
    if isinstance(value, (list, tuple)) and isinstance(source, list):
        return _adopt_items(value, source, is_random)
    if isinstance(value, dict) and isinstance(source, dict):
        for name in value.keys() & source.keys():
            value[name] = adopt(value[name], source[name], is_random)
    elif (fields := trees.record_fields(value)) and isinstance(source, dict):
        set_fields(value, adopt(fields, source, is_random))
    return value


def _adopt_text(text: str | bytes | bytearray, source: Any, is_random: bool) -> Any:
    source_type = str if isinstance(text, str) else bytes
    if not isinstance(source, source_type) or _is_path_or_url(text):
        return text
    if is_random or len(source) >= _MIN_DATA_CHARACTERS:
        return type(text)(source)  # type: ignore[arg-type]
    return text


def _adopt_items(sequence: list[Any] | tuple[Any, ...], source: list[Tree], is_random: bool) -> Any:
    item_types = set(map(type, sequence)) | set(map(type, source))
    is_long = len(source) >= _MIN_DATA_ITEMS
    is_data = is_long or (is_random and len(item_types) == 1)
    holds_paths = bool(sequence) and _is_path_or_url(sequence[0])
    if item_types <= trees.SCALARS and is_data and not holds_paths:
        items = source
    elif len(sequence) == len(source):
        items = [adopt(item, other, is_random or is_long) for item, other in zip(sequence, source, strict=True)]
    else:
        return sequence
    is_named_tuple = hasattr(sequence, "_fields")
    return type(sequence)(*items) if is_named_tuple else type(sequence)(items)


def _is_path_or_url(value: object) -> bool:
    """These are never shared, because they lead to a side's own files, or to a folder that lasts for one set-up."""
    if not isinstance(value, str) or len(value) > _MAX_PATH_LENGTH or "\n" in value:
        return False
    return os.path.isabs(value) or "://" in value or os.path.exists(value)
