"""Short names for what something depends on."""

import hashlib
import json
from collections.abc import Iterable


def digest(*parts: object) -> str:
    return of_bytes(json.dumps(parts, default=str, sort_keys=True).encode())


def of_bytes(data: bytes) -> str:
    return of_blocks([data])


def of_blocks(blocks: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for block in blocks:
        whole.update(block)
    return whole.hexdigest()[:20]
