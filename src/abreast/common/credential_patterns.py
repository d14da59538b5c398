"""Recognises credentials by their place in a text, such as `--api-key KEY` or `https://user:password@host`.

In ML code, `key`, `token` and `pass` are ordinary words. So a name alone marks a credential only if it is unambiguous,
like `password`. An ambiguous name also needs the right place, such as a URL's query, or a value that looks random.
"""

import functools
import re
from collections.abc import Iterator

MASK = "***"
Span = tuple[int, int]

# Names.
_SURE_NAME = re.compile(
    r"""(?: password | passwd | passphrase | secret | credentials? | authorization | cookie
          | (?:api|access|secret|private|account|subscription|master) [_-]? keys?
          | (?:api|access|auth|refresh|session|security|private|hf|hub|github) [_-]? token
          | (?:db|pg|sql|redis|user|admin|root|smtp|proxy) [_-]? (?:pass|pwd) )$""",
    re.IGNORECASE | re.VERBOSE,
)
_AMBIGUOUS_NAME = re.compile(
    r"""(?:^|[_.-]) (?:token|key|pass|auth|sig|signature)$ | _(?:pat|pwd)$ | (?:token|key)_\d+$
      | (?:^|_) (?:secret|password|api_?key) _ (?!.*(?:id|name|file|path|dir|url|type|len|length|size)s?$)""",
    re.IGNORECASE | re.VERBOSE,
)
_HARMLESS_NAME = re.compile(
    r"""(?:^|[_.-]) (?: eos|bos|pad|unk|mask|sep|cls|stop|start|end|next|first|last|max|min|per|cache|sort|primary|group
                      | rng|prng|random|public|forward|backward|single|multi|compiler ) [_-] (?:token|key|pass)$""",
    re.IGNORECASE | re.VERBOSE,
)

# Values.
_JUDGED_LENGTH = 64  # A value is judged by its start. Reading each to its end could take quadratic time.
_SETTING = re.compile(r"-?\d{1,3}|true|false|none|null|yes|no|on|off|\*\*\*(?:#\d+)?|", re.IGNORECASE)
_COUNT = re.compile(r"\d{1,7}")
_ORDINARY = re.compile(r".{0,5}|[-+.\d]{1,11}|[A-Z]?[a-z]{1,11}|[A-Z]{1,11}|\*\*\*.*")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z\d]{16}")
_QUOTED = r"""\\"[^"]*"|"[^"\n]*"|'[^'\n]*'"""
# A bare value ends where a shell's word, a quotation or a parameter of a case's id does.
_BARE = r"""(?:(?!,\s|,\w+=|[\])]+(?:[\s.,:#'"]|$))[^\s;&|'"`]|['"](?=\w))+"""
_WORD = rf"(?:{_QUOTED}|{_BARE})"
_SPACE = r"(?:[ \t]|\\\n)+"  # A shell command may continue on the next line.
_VALUE = re.compile(rf"""{_QUOTED}|\[[^\]\n]*\]|{_BARE}""")
_AUTH_SCHEME = re.compile(r"(?:Bearer|Basic|Token|Digest|Negotiate|Api-?Key|Key) +", re.IGNORECASE)
_REST_OF_HEADER = re.compile(r"""[^\n'"`]+""")
_MORE_WORDS = re.compile(rf"(?:{_SPACE}(?![-#\\]|\d?[<>]){_WORD})*")  # up to the next option, comment or redirection
_PROSE = re.compile(r"(?:or|and|to|is|with|for|if|in|was|must|needs|takes|\(\w+) ")  # as in "Give --api-key or set..."

_NAME_AND_SEPARATOR = re.compile(
    rf"""(?<![\w.-]) (?: (?P<option>--[\w-]+) {_SPACE} (?!-)
                       | (?P<name>[\w.-]+) (?P<separator> =(?!=) | \\?["']\ *:\ * | :(?!:)\ * ) )""",
    re.VERBOSE,
)

_PORT = r"\d{2,5}(?![A-Za-z\d])"
_FIXED_PLACES = [
    re.compile(pattern)
    for pattern in (
        # https://user:password@host, and https://token@host
        r'://([^/\s"]+)(?=@)',
        # A password with a slash, unless it reads as a port and a path, as in https://example.org:8443/repo@main
        rf"://(?!(?:localhost|[\w-]+\.[\w.-]+):{_PORT})([\w.%+-]*:[^\s@\"]{{1,500}}(?:@[^/\s@\"]*)*)(?=@)",
        # A URL that a label has cut short before its @
        r"://([\w.%+-]*:(?!\d*[/…])[^\s@…]{1,500}|[\w-]{32,})(?=…)",
        # curl -u user:password, but not docker run -u 1000:1000
        rf"""(?<![\w-])(?:-u ?|--(?:proxy-)?user[ =]|--auth[ =])['"]?(?!\d+:\d)[\w.@+$-]*(?<!\.py):(?!//)({_BARE})""",
        r"(?i:\bBearer) +((?![a-z]+\b)[\w.~+/=-]{8,})",
        # The keys of OpenAI, Anthropic, Hugging Face, GitHub, GitLab, Slack, AWS and Google, and JSON web tokens
        r"(?<![\w-])(sk-(?=[\w-]{0,99}?[A-Za-z\d]{16})[\w-]{20,}|(?:hf|gh[pousr])_[A-Za-z\d]{30,}|github_pat_\w{30,}"
        r"|(?:glpat|xox[abp])-[\w-]{20,}|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)",
    )
]
_ANY_HINT = re.compile(
    r"://|-u|key|token|secret|pass|pwd|pat|auth|sig|cred|cookie|bearer|sk-|hf_|gh._|xox|a.ia|aiza|eyj"
)
"""Every text with a credential matches this in lower case. It rules out most texts quickly."""


def find(text: str) -> list[Span]:
    """Return the start and the end of each credential. They may overlap."""
    if not _ANY_HINT.search(text.lower()):
        return []
    spans = [match.span(1) for pattern in _FIXED_PLACES for match in pattern.finditer(text)]
    return [(start, end) for start, end in [*spans, *_named_values(text)] if not _is_masked(text[start:end])]


def is_distinctive(value: str) -> bool:
    """Return whether a value can be told from ordinary text. `1`, `true`, `4096` and `postgres` cannot."""
    return not _ORDINARY.fullmatch(value)


def is_secret_variable(name: str) -> bool:
    """Return whether an environment variable's name, such as `OPENAI_API_KEY`, marks its value as a secret."""
    return _kind_of_name(name) is not None


def is_secret_entry(name: str, value: str) -> bool:
    """Return whether a value of a table, such as a run's metadata or a case's parameters, is a credential."""
    return _is_credential(name, value, is_telling_place=name.isupper())


@functools.lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> str | None:
    if not re.fullmatch(r"[\w.-]+", name):
        return None
    if _SURE_NAME.search(name):
        return "sure"
    return "ambiguous" if _AMBIGUOUS_NAME.search(name) and not _HARMLESS_NAME.search(name) else None


def _is_masked(text: str) -> bool:
    return bool(re.fullmatch(r"\*\*\*(?:#\d+)?", text))


def _is_credential(name: str, value: str, is_telling_place: bool) -> bool:
    kind = _kind_of_name(name)
    if kind is None or _SETTING.fullmatch(value):
        return False
    if kind == "sure":
        return True
    is_token = name.lower().endswith("token")
    if is_token and _COUNT.fullmatch(value):
        return False
    if is_telling_place or _RANDOM.search(value):
        return True
    return is_token and is_distinctive(value) and bool(re.fullmatch(r"[\w.+/=-]+", value))


def _named_values(text: str) -> Iterator[Span]:
    """Yield the credentials that follow a name, as in `DB_PASS=x`, `?key=x`, `--token x` and `X-Api-Key: x`."""
    position = 0
    while match := _NAME_AND_SEPARATOR.search(text, position):
        position = match.end()
        name, separator = match["option"] or match["name"], match["separator"] or " "
        if _kind_of_name(name) is None or (match["option"] and _PROSE.match(text, match.end())):
            continue
        scheme = _AUTH_SCHEME.match(text, match.end())
        start = scheme.end() if scheme else match.end()
        is_header = separator.startswith(":") and bool(re.search("-|^Authorization$|^Cookie$", name, re.IGNORECASE))
        pattern = _REST_OF_HEADER if is_header and name.lower().endswith("cookie") else _VALUE
        value = pattern.match(text, start, start + _JUDGED_LENGTH) or pattern.match(text, start)
        if not value:
            continue
        if separator.startswith(":") and not (is_header or is_distinctive(value[0])):
            continue  # This is a sentence, such as "Wrong password: try again".
        before = text[match.start() - 1 : match.start()]
        is_parameter = before in ("[", ",") or separator.startswith(":")
        is_telling_place = (
            is_header or before in ("?", "&") or name.isupper() or (name.endswith("token") and not is_parameter)
        )
        if _is_credential(name, value[0].strip("\\\"'"), is_telling_place):
            position = (pattern.match(text, start) or value).end()
            takes_several = re.fullmatch("--.*api.?keys?", name)  # vLLM does.
            if takes_several and (more := _MORE_WORDS.match(text, position)):
                position = more.end()
            yield start, position
