"""Short hashes, used as cache keys and as the names of stored files."""

import hashlib
import json
from collections.abc import Iterable

_HEX_DIGITS = 20  # These 80 bits are short enough for a file's name, and too many to collide by chance.


def digest(*parts: object) -> str:
    """Return a hash of the values' JSON form. A value that JSON cannot hold is hashed by its `str`."""
    return digest_bytes(json.dumps(parts, default=str, sort_keys=True).encode())


def digest_bytes(data: bytes) -> str:
    return digest_blocks([data])


def digest_blocks(blocks: Iterable[bytes]) -> str:
    """Return the hash of the blocks as if they were joined, without holding them all in memory."""
    sha256 = hashlib.sha256()
    for block in blocks:
        sha256.update(block)
    return sha256.hexdigest()[:_HEX_DIGITS]
