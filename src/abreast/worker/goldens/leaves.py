"""Arguments and results as flat tables, from a path such as `output['scores'][0]` to a tensor or a short text."""

import array
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from abreast.worker import tensors, trees
from abreast.worker.protocol import Leaves, Opaque, Tensor, Tree
from abreast.worker.suites.case import label

OPAQUE = "an object of type "
_LONG = 16
_FLOAT = re.compile(r"-?\d+\.\d{8,}(e[-+]\d+)?")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


class Describer(trees.Copier):
    """For arguments, of which a function or a dtype is known by its name."""

    def copy(self, value: Any) -> Tree:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value) and "\n" not in value):
            return Opaque("a path")  # which differs from run to run
        if tensors.is_a(value, "torch", "device") or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            return Opaque("a device")
        tree = super().copy(value)
        return Opaque(label(value)) if isinstance(tree, Opaque) else tree


def flatten(parts: Mapping[str, Tree], are_results: bool) -> Leaves:
    """A result's floats become tensors, so that they get a tolerance."""
    return {path: leaf for name, part in parts.items() for path, leaf in _leaves(part, name, are_results)}


def _leaves(tree: Tree, path: str, is_result: bool) -> Iterator[tuple[str, Tensor | str]]:
    kinds = set(map(type, tree)) if isinstance(tree, list) else {type(tree)}
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, Opaque):
        yield path, OPAQUE * is_result + tree.kind
    elif is_result and kinds in ({float}, {complex}) and (not isinstance(tree, list) or len(tree) >= _LONG):
        items = tree if isinstance(tree, list) else [tree]
        numbers = items if kinds == {float} else [part for item in items for part in (item.real, item.imag)]
        shape = (len(items),) if items is tree else ()
        yield path, Tensor("float64" if kinds == {float} else "complex128", shape, array.array("d", numbers).tobytes())
    elif tree and (isinstance(tree, dict) or (isinstance(tree, list) and not _is_plain(kinds, is_result))):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(item, f"{path}[{key!r}]", is_result)
    else:
        text = ascii(tree)
        yield (
            path,
            text if len(text) <= 100 else f"{text[:60]}... ({len(text)} characters, {zlib.crc32(text.encode()):08x})",
        )


def _is_plain(kinds: set[type], is_result: bool) -> bool:
    return kinds <= trees.SCALARS and not (is_result and kinds & {float, complex})


def with_tensors(tree: Tree, path: str, stored: Leaves) -> Tree:
    """The tree with the stored tensors in place of its own."""
    if isinstance(tree, Tensor):
        return stored[path]
    if isinstance(tree, dict):
        return {key: with_tensors(item, f"{path}[{key!r}]", stored) for key, item in tree.items()}
    if isinstance(tree, list) and not set(map(type, tree)) <= trees.SCALARS:
        return [with_tensors(item, f"{path}[{place}]", stored) for place, item in enumerate(tree)]
    return tree


def _told(leaf: Tensor | str) -> str:
    return f"{leaf.dtype} tensor {list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf


def _are_alike(one: str, other: str) -> bool:
    """A float argument that was computed may differ in its last bits from machine to machine."""
    if one == other or not (_FLOAT.fullmatch(one) and _FLOAT.fullmatch(other)):
        return one == other
    return math.isclose(float(one), float(other), rel_tol=1e-6)


def mismatches(expected: Leaves, actual: Leaves) -> list[str]:
    """Of all but the tensors' values."""
    found = [f"{path} is missing, expected {_told(leaf)}" for path, leaf in expected.items() if path not in actual]
    for path, leaf in actual.items():
        if path not in expected:
            found.append(f"{path} is new: {_told(leaf)}")
        elif not _are_alike(_told(leaf), _told(expected[path])):
            found.append(f"{path} is {_told(leaf)}, expected {_told(expected[path])}")
    return found
