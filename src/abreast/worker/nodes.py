"""The lists and dicts in a `Tree` that remember the class that they were copied from."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from abreast.worker.protocol import Opaque

Role = Literal["container", "ordered", "object", "function"]
"""What `Fields` stand for.

    container   a mapping or a table, or a wrapper around the field `VALUES`
    ordered     a mapping whose order is part of its value
    object      an object's attributes
    function    a function's name, and what it is bound to
"""

ORDER_PREFIX = "order of "
"""The order of a mapping's keys has a path of its own, so that it can be random while the values are not."""

UNREAD_ITEMS = Opaque("iterator that is too long or too slow to finish")
"""The last item of an iterator that was not read to its end."""


class Attribute(NamedTuple):
    """The key of a container's own attribute, which cannot be mistaken for the key of one of its items."""

    name: str


VALUES = Attribute("values")
"""The key of a wrapper's contents. Variants may differ in wrappers, as when one gives a Series and one an array."""


class Items(list[Any]):
    """The items of any sequence or set other than a list."""

    __slots__ = ("kind",)

    def __init__(self, kind: str, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Items) and self.kind == other.kind and list.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (self.kind, self[:])


class Fields(dict[Any, Any]):
    """The named parts of anything other than a dict."""

    __slots__ = ("kind", "role")

    def __init__(self, kind: str, fields: Mapping[Any, Any], role: Role = "container") -> None:
        super().__init__(fields)
        self.kind = kind
        self.role = role

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self.kind == other.kind and dict.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (self.kind, dict(self), self.role)


def kind_of(tree: object) -> str:
    """Return the name of the class that a list, a dict or a scalar was copied from."""
    return tree.kind if isinstance(tree, (Items, Fields)) else type(tree).__name__


def role_of(tree: object) -> Role:
    return tree.role if isinstance(tree, Fields) else "container"


def layout_of(tree: object) -> object:
    """Return what two trees have in common if they can differ only in their items."""
    if isinstance(tree, list):
        return kind_of(tree), len(tree)
    return (kind_of(tree), tuple(tree)) if isinstance(tree, dict) else type(tree)


def child_path(path: str, key: object) -> str:
    """Return the path of a list's item or of a dict's."""
    return f"{path}.{key.name}" if isinstance(key, Attribute) else f"{path}[{key!r}]"


def is_private(parent: object, key: object) -> bool:
    """Return whether the key names a private attribute."""
    if isinstance(key, Attribute):
        return key.name.startswith("_")
    return role_of(parent) in ("object", "function") and isinstance(key, str) and key.startswith("_")
