"""Arguments and results as flat tables, from a path such as `output['scores'][0]` to a tensor or a short text.

These paths and texts are written to a golden's manifest, so credentials are masked here.
"""

import array
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from abreast.common.redaction import redact
from abreast.worker import tensors, trees
from abreast.worker.goldens import constants
from abreast.worker.goldens.format1 import Format1Copier
from abreast.worker.labels import label
from abreast.worker.nodes import ORDER_PREFIX, Fields, Items, child_path, kind_of, layout_of, role_of
from abreast.worker.protocol import Leaves, Opaque, Tensor, Tree

CLASS_PREFIX = "class of "
_OPAQUE_PREFIX = "an object of type "
_COMPUTED_FLOAT = re.compile(r"-?\d+\.\d{8,}(e[-+]\d+)?")  # Nobody types this many digits.
_OBJECT_LABEL = re.compile(r"[A-Z]\w* ?\(")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_CHECKSUM = re.compile(r" \(\d+ characters, [0-9a-f]{8}\)$")
_MAY_HOLD_CREDENTIALS = re.compile("['\":=]")  # This quick test rules out most paths and all numbers.
_MAX_CREDENTIAL_LENGTH = 10_000  # Searching all of a long text would be slow, and only its start is kept.


class ArgumentCopier(Format1Copier):
    """Copies arguments. A function, a dtype or a plain object is kept by its name, and paths and devices only as such.

    Classes and private state are left out in every version. They show in the results if they matter.
    """

    def copy(self, value: Any) -> Tree:
        if _is_path(value):
            return Opaque("a path")  # A temporary file's path differs from run to run.
        if tensors.is_instance(value, "torch", "device") or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            return Opaque("a device")
        tree = super().copy(value)
        return Opaque(label(value)) if isinstance(tree, Opaque) else tree


def result_copier(version: int) -> trees.TreeCopier:
    """Return what copies the results for a golden of this format version."""
    return Format1Copier() if version == 1 else trees.TreeCopier(whole_modules=True)


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value) and "\n" not in value)


def flatten(parts: Mapping[str, Tree], are_results: bool, version: int = 2) -> Leaves:
    """Return the leaves of named trees. The floats in results become tensors, so that they get a tolerance."""
    walker = _Walker(are_results, is_whole=are_results and version > 1)
    return {mask_credentials(path): leaf for name, part in parts.items() for path, leaf in walker.walk(part, name)}


class _Walker(NamedTuple):
    is_result: bool
    is_whole: bool  # classes and order are leaves too

    def walk(self, tree: Tree, path: str) -> Iterator[tuple[str, Tensor | str]]:
        if self.is_whole and isinstance(tree, (Items, Fields)):
            yield CLASS_PREFIX + path, _as_text(tree.kind)
            # A plain dict's order is left out. It may follow the hash seed, which a golden does not share.
            if role_of(tree) == "ordered":
                yield ORDER_PREFIX + path, _as_text(list(tree))
        if isinstance(tree, Tensor):
            yield path, tree
        elif isinstance(tree, Opaque):
            yield path, _OPAQUE_PREFIX + tree.kind if self.is_result else mask_argument(path, tree.kind)
        elif self.is_result and (tensor := _floats_as_tensor(tree)):
            yield path, tensor
        elif isinstance(tree, dict) and tree:
            for key, item in tree.items():
                yield from self.walk(item, child_path(path, key))
        elif isinstance(tree, list) and not _is_stored_as_text(tree, self.is_result):
            yield from self._walk_list(tree, path)
        elif self.is_result and not self.is_whole:
            yield path, _as_text(tree)
        else:
            yield path, mask_argument(path, _as_text(tree))

    def _walk_list(self, items: list[Tree], path: str) -> Iterator[tuple[str, Tensor | str]]:
        if self.is_whole and (columns := _as_columns(items)):
            yield from self.walk(columns, f"{path}[*]")
        else:
            for index, item in enumerate(items):
                yield from self.walk(item, f"{path}[{index}]")


def _as_columns(rows: list[Tree]) -> dict[Any, list[Tree]] | None:
    """Return many rows of one layout as a list for each field, so that a manifest does not need a line for each."""
    first = rows[0]
    if len(rows) < constants.MIN_TENSOR_LIST_LENGTH or not isinstance(first, (list, dict)):
        return None
    is_long_list = isinstance(first, list) and len(first) >= constants.MIN_TENSOR_LIST_LENGTH
    if is_long_list or not first or len(set(map(layout_of, rows))) > 1:
        return None
    keys = list(first) if isinstance(first, dict) else range(len(first))
    columns = {key: [row[key] for row in rows] for key in keys}
    return columns if type(first) is dict else Fields(kind_of(first), columns, role_of(first))


def _floats_as_tensor(tree: Tree) -> Tensor | None:
    """Return a float, a complex number, or a long list of either as a tensor, and None for anything else."""
    is_list = isinstance(tree, list)
    if is_list and len(tree) < constants.MIN_TENSOR_LIST_LENGTH:
        return None
    items = tree if is_list else [tree]
    shape = (len(items),) if is_list else ()
    types = set(map(type, items))
    if types == {float}:
        return Tensor("float64", shape, array.array("d", items).tobytes())
    if types == {complex}:
        parts = [part for item in items for part in (item.real, item.imag)]
        return Tensor("complex128", shape, array.array("d", parts).tobytes())
    return None


def _is_stored_as_text(items: list[Tree], is_result: bool) -> bool:
    types = set(map(type, items))
    needs_tolerance = is_result and types & {float, complex}
    return types <= trees.SCALARS and not needs_tolerance


def _as_text(value: Tree) -> str:
    text = ascii(value)
    if len(text) <= constants.MAX_TEXT_LENGTH:
        return mask_credentials(text)
    # Masking comes first, because a credential that was cut short can no longer be recognised.
    start = redact(text[:_MAX_CREDENTIAL_LENGTH])[: constants.SHORTENED_TEXT_LENGTH]
    return f"{start}...{_checksum(text)}"


def mask_credentials(text: str) -> str:
    """Return a path or a text without its credentials.

    A masked text ends in a checksum of the original. Otherwise a change to the hidden part would pass as a match.
    """
    if not _MAY_HOLD_CREDENTIALS.search(text) or _CHECKSUM.search(text):
        return text
    masked = redact(text)
    return text if masked == text else masked + _checksum(text)


def names_credential(path: str) -> bool:
    """Return whether the last name in a path, such as `api_key`, marks its value as a credential."""
    name = path.rstrip("']")
    return redact(f"{name}=value").endswith("=***")


def mask_argument(path: str, text: str) -> str:
    """Mask an argument's text. A string is masked whole if its name, such as `api_key`, marks it as a credential."""
    is_string = text.startswith(("'", '"', "b'", 'b"'))
    if not is_string or not names_credential(path):
        return mask_credentials(text)
    return "***" + _own_checksum(text)


def _checksum(text: str) -> str:
    return f" ({len(text)} characters, {zlib.crc32(text.encode()):08x})"


def is_opaque(leaf: Tensor | str) -> bool:
    """Return whether a result is an object whose contents abreast cannot read."""
    return isinstance(leaf, str) and leaf.startswith(_OPAQUE_PREFIX)


def with_stored_tensors(tree: Tree, path: str, stored: Leaves) -> Tree:
    """Return the tree with the stored tensors in place of its own."""
    if isinstance(tree, Tensor):
        return stored[mask_credentials(path)]
    if isinstance(tree, dict):
        return {key: with_stored_tensors(item, child_path(path, key), stored) for key, item in tree.items()}
    if isinstance(tree, list) and not _is_stored_as_text(tree, is_result=False):
        return [with_stored_tensors(item, f"{path}[{index}]", stored) for index, item in enumerate(tree)]
    return tree


def mismatches(expected: Leaves, actual: Leaves) -> list[str]:
    """Return the differences in structure, shapes, dtypes and texts. The values in tensors are not compared."""
    messages = [
        f"{path} is missing, expected {_describe(leaf)}" for path, leaf in expected.items() if path not in actual
    ]
    for path, leaf in actual.items():
        if path not in expected:
            messages.append(f"{path} is new: {_describe(leaf)}")
        elif not _texts_match(_describe(leaf), _describe(expected[path])):
            messages.append(f"{path} is {_describe(leaf)}, expected {_describe(expected[path])}")
    return messages


def _describe(leaf: Tensor | str) -> str:
    return f"{leaf.dtype} tensor {list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf


def _texts_match(first: str, second: str) -> bool:
    if first == second:
        return True
    # An object among the arguments counts by its class. Its `repr` may list settings, such as an optimizer's `fused`.
    if (class_name := _OBJECT_LABEL.match(first)) and second.startswith(class_name[0]):
        return True
    if _COMPUTED_FLOAT.fullmatch(first) and _COMPUTED_FLOAT.fullmatch(second):
        return math.isclose(float(first), float(second), rel_tol=constants.FLOAT_ARGUMENT_RTOL)
    # The checksums decide, because one text may have been masked where the other was not.
    return _own_checksum(first) == _own_checksum(second) and any(map(_CHECKSUM.search, (first, second)))


def _own_checksum(text: str) -> str:
    """Return the checksum of what a text was before it was masked or shortened."""
    checksum = _CHECKSUM.search(text)
    return checksum[0] if checksum else _checksum(text)
