"""Keeps credentials out of runs and messages, which are saved and shared."""

import re

_SHELL_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;&|])+"""
_SPACE = r"(?:[ \t]|\\\n)+"  # A shell command may continue on the next line.
_NOT_A_COUNT = r"(?!\d{1,7}(?![^\s;&|,'\")]))"  # The value in `--max-token 512` is not a secret.
_OPTION_START = r"--(?:[\w-]*[-_])?"
_MORE_WORDS = rf"(?:{_SPACE}(?![-#\\]|\d?[<>]){_SHELL_WORD})*"  # up to the next option, comment or redirection

# In each pattern, group 1 is kept and group 2 is the secret.
_PATTERNS = (
    # https://user:password@host
    r"(://)([^/\s]+)(?=@)",
    # --api-key KEY KEY, since vLLM takes several
    rf"({_OPTION_START}api.?keys?(?:=|{_SPACE}))({_SHELL_WORD}{_MORE_WORDS})",
    # --hf-token TOKEN
    rf"({_OPTION_START}(?:password|secret|token(?!{_SPACE}(?!{_NOT_A_COUNT}))){_SPACE})(?!-)({_SHELL_WORD})",
    # HF_TOKEN=TOKEN
    rf"((?:secret|password|passwd|api.?keys?)=|token={_NOT_A_COUNT})(?!=)({_SHELL_WORD})",
    # AWS_SECRET_ACCESS_KEY=KEY, or X-Amz-Signature=SIGNATURE in a URL
    r"""((?:token|secret|password|passwd|api.?key|signature|credential)\w*=)("[^"]*"|'[^']*'|[^\s&'"]{8,})""",
    # "api_key": "KEY"
    r"""((?:token|secret|password|api.?keys?)\\?["']: *)("[^"]*"|'[^']*'|\\"[^"]*"|\[[^\]]*\])""",
    # Authorization: Bearer TOKEN
    r"(\bBearer +)([^\s'\"]{8,})",
)


def redact(text: str) -> str:
    """Return the text with `***` in place of each credential."""
    for pattern in _PATTERNS:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return text


def credentials(text: str) -> list[str]:
    """Return the words that `redact` hides. A program that was given them may print them in another form."""
    hidden = [match[2] for pattern in _PATTERNS for match in re.finditer(pattern, text, re.IGNORECASE)]
    return re.findall(r"""[^\s"'\\\[\],]+""", " ".join(hidden))


def sanitize(text: str) -> str:
    """Return the text without credentials, and without characters that cannot be saved as UTF-8."""
    return redact(text).encode(errors="backslashreplace").decode()
