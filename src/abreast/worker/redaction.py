"""Keeps credentials out of runs and messages, which are saved and shared."""

import re

_PATTERNS = (
    r"(://)[^/\s]+(?=@)",
    r"""((?:token|secret|password|passwd|api.?key|signature|credential)\w*=)(?:"[^"]*"|'[^']*'|[^\s&'"]{8,})""",
    r"(--(?:[\w-]*-)?(?:token|password|api.?key) +|\bBearer +)[^\s'\"]{8,}",
)


def redact(text: str) -> str:
    for pattern in _PATTERNS:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return text
