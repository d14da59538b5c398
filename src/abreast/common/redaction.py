"""Keeps credentials out of runs and messages, which are saved and shared."""

import re

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;&|])+"""
_GAP = r"(?:[ \t]|\\\n)+"
_NO_COUNT = r"(?!\d{1,7}(?![^\s;&|,'\")]))"  # as in --max-token 512
_PATTERNS = (
    r"(://)([^/\s]+)(?=@)",
    rf"(--(?:[\w-]*[-_])?api.?keys?(?:=|{_GAP}))({_WORD}(?:{_GAP}(?![-#\\]|\d?[<>]){_WORD})*)",  # vLLM takes several
    rf"(--(?:[\w-]*[-_])?(?:password|secret|token(?!{_GAP}(?!{_NO_COUNT}))){_GAP})(?!-)({_WORD})",
    rf"((?:secret|password|passwd|api.?keys?)=|token={_NO_COUNT})(?!=)({_WORD})",
    r"""((?:token|secret|password|passwd|api.?key|signature|credential)\w*=)("[^"]*"|'[^']*'|[^\s&'"]{8,})""",
    r"""((?:token|secret|password|api.?keys?)\\?["']: *)("[^"]*"|'[^']*'|\\"[^"]*"|\[[^\]]*\])""",
    r"(\bBearer +)([^\s'\"]{8,})",
)


def redact(text: str) -> str:
    for pattern in _PATTERNS:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return text


def credentials(text: str) -> list[str]:
    """The words that `redact` hides, which a program that was given them may print in another form."""
    hidden = [match[2] for pattern in _PATTERNS for match in re.finditer(pattern, text, re.IGNORECASE)]
    return re.findall(r"""[^\s"'\\\[\],]+""", " ".join(hidden))


def sanitize(text: str) -> str:
    """Return the text without credentials, and without characters that cannot be saved as UTF-8."""
    return redact(text).encode(errors="backslashreplace").decode()
