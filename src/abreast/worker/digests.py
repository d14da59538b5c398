"""Short names for what something depends on."""

import hashlib
import json


def digest(*parts: object) -> str:
    return of_bytes(json.dumps(parts, default=str, sort_keys=True).encode())


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
