"""Hides secrets. It errs towards hiding, as a masked word costs little.

A secret is known by the name that it is given under, by its place in a URL or a command, by a
provider's prefix, by looking random, or by being the value of one of the job's own secret settings.
"""

import functools
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

_HIDDEN = "..."
_MOST_ARGUMENTS, _LONGEST, _SHOWN = 500, 8000, 1000
# Characters. Texts up to this length, such as paths, recur at every tick, so they get the larger
# cache.
_SHORT_TEXT = 400

# Names are judged by their words, so --hf_token and apiKey are secrets, and --tokenizer is none.
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURELY_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|token$|connectionstring"
    r"|(api|access|account|auth|hf|hub|licen[cs]e|private|refresh|wandb)(key|token(?!iz))"
)
_OFTEN_SECRET = {"auth", "cookie", "dsn", "jwt", "key", "pass", "pat", "pwd", "sig", "signature"}
# A name that ends in one of these words describes a secret, and does not hold one.
_ABOUT_A_SECRET = {
    *("dir", "error", "exception", "file", "id", "json", "len", "length", "lock", "name", "path"),
    *("py", "size", "txt", "type", "warning", "yaml"),
}
_MAY_HAVE_SPACES = re.compile(r"passw(or)?d|passphrase|cookie|authorization", re.I)
_TAKES_SEVERAL = re.compile(r"(api.?key|keys|tokens|secrets|passwords)$", re.I)

_NAMED = re.compile(
    r"(?<![\w.-])(?P<name>(?i:(?:api|access|private|secret) )?[\w.-]{2,80}+)"
    r"""(?:(?P<quote>\\*["'])?[ \t]*(?P<sign>=>?(?!=)|:(?![:/]))[ \t]*"""
    r"""|(?P<listed>\\*["'],[ ]?)(?=b?\\*["'])|[ ]+)"""
)
_QUOTED = re.compile(
    r"""(?:\w+\()?b?(?:(\\+["']).*?(?:\1|$)|(["'])(?:\\.|(?!\2).)*\2?)|\[[^\]\n]*\]?""", re.M
)
# An unquoted value ends at a space, at the next assignment, or at the punctuation that closes its
# word.
_BARE = r"""(?:(?![&;,][\w.-]{1,40}=|\\*["']?[,;)\]}]{0,4}(?:\s|$))%s)+"""
_WORD = re.compile(r"(?:(?:Bearer|Basic|Token) )?" + _BARE % r"\S")
_PART_OF_A_PATH = re.compile(_BARE % r"[^\s/]")
_WORDS_UP_TO_A_FLAG = re.compile(_BARE % r"\S" + r"(?: +(?![-&|<>]|\S+\.py\b)[^\s;\"']+)*")
_REST_OF_THE_LINE = re.compile(r"""(?:(?!\\n|["'][,)\]}]*(?:\s|$)).)+""")
_ALREADY_HIDDEN = re.compile(r"""\.\.\.(?![^\s/\\"'&;,.)\]}])""")

_PREFIXES = (
    r"hf_|api_org_|[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|nvapi-|wandb_v1_|AIza"
    r"|ya29\.|pypi-|npm_|dckr_pat_|gsk_|xai-|r8_|hv[sb]\."
)
# The programs that take a password after an option which does not say so.
_LOGINS = (
    r"wandb login |curl\b[^;|&\n]{0,200}? (?:-u|--user) |sshpass -p ?"
    r"|(?:docker|podman) login\b[^;|&\n]{0,200}? -p |redis-cli\b[^;|&\n]{0,200}? -a "
)
# Secrets that are known by their shape. In each alternative the group captures the text before the
# secret, which is kept, and the rest of the match is masked.
_BY_SHAPE = re.compile(
    rf"()(?<![A-Za-z0-9])(?:(?:{_PREFIXES})(?=[a-z_-]*[A-Z0-9])[\w-]{{16,}}|A[KS]IA[A-Z0-9]{{16}}"
    r"|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
    r"|(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?s:.+?)(?=-----END|\Z)"
    # A password may hold "/" or "@", so it runs to the last "@" of its word.
    r"|(://)(?:[^/\s\"':]{0,200}:[^\s\"']{0,400}|[^/\s\"']{1,400})(?=@)"
    r"|(\bBearer )[^\s\"']+"
    r"|(hooks\.slack\.com/(?:services|workflows|triggers)/|/api/webhooks/)[^\s\"']+"
    rf"|(\b(?:{_LOGINS}))(?!-)[^\s\"';]+"
)
_LOGIN_BEFORE = re.compile(rf"\b(?:{_LOGINS})$")
_LONG_WORD = re.compile(r"(?<!\w)[A-Za-z0-9]{20,}(?!\w)")
_RUNS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


class Masked(Struct, frozen=True):
    """The base of every type that holds a job's text and is shown, stored or sent.

    Its string fields are masked whenever an instance is made, copied or decoded, so no caller can
    forget to mask them.
    """

    def __post_init__(self) -> None:
        for name, value in zip(self.__struct_fields__, astuple(self), strict=True):
            if type(value) is str and (safe := without_secrets(value)) != value:
                force_setattr(self, name, safe)


def without_secrets(text: str) -> str:
    """Masks the secrets in a text.

    Call it before cutting the text, as a cut can part a secret from the name that marks it.
    """
    return (_mask_short if len(text) <= _SHORT_TEXT else _mask_long)(text)


def _mask(text: str) -> str:
    text = _BY_SHAPE.sub(lambda match: match[match.lastindex or 0] + _HIDDEN, text)
    return _LONG_WORD.sub(_unless_random, _without_named_values(text))


_mask_short, _mask_long = functools.lru_cache(8192)(_mask), functools.lru_cache(16)(_mask)


def _unless_random(match: re.Match[str]) -> str:
    """Masks the word if it looks random.

    A random string changes between digits and the two cases far more often than a name does.
    """
    word = match[0]
    mixed = word != word.lower() and word != word.upper() and not word.isalpha()
    return _HIDDEN if mixed and len(_RUNS.findall(word)) > 0.4 * len(word) else word


@functools.lru_cache(4096)
def _words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


def _is_surely_secret(name: str) -> bool:
    words = _words_of(name)
    found = _SURELY_SECRET.search("".join(words))
    return found is not None and words[-1] not in _ABOUT_A_SECRET


def _may_be_secret(name: str) -> bool:
    return _is_surely_secret(name) or not _OFTEN_SECRET.isdisjoint(_words_of(name)[-1:])


def _without_named_values(text: str) -> str:
    parts: list[str] = []
    kept_from = at = 0
    while named := _NAMED.search(text, at):
        at = named.end()
        if _may_be_secret(named["name"]) and (value := _value_after(named)):
            parts += text[kept_from:at], _HIDDEN
            kept_from = at = value.end()
    return "".join([*parts, text[kept_from:]])


def _value_after(named: re.Match[str]) -> re.Match[str] | None:
    """Matches the value that follows a secret's name.

    Returns None if the name is only a word in a sentence, or if its value is already hidden.
    """
    text, at, name = named.string, named.end(), named["name"]
    before = text[max(0, named.start() - 4) : named.start()]
    is_flag, bare = name.startswith("--"), _WORD
    if _ALREADY_HIDDEN.match(text, at):
        return None
    if named["sign"] == ":":
        # A lone word such as "key" before a colon is often just part of an error message, as in
        # "unknown key: 'lr'", so what follows it is not masked.
        spaced = _MAY_HAVE_SPACES.search(name)
        if not (spaced or named["quote"] or len(_words_of(name)) > 1 or _is_surely_secret(name)):
            return None
        bare = _REST_OF_THE_LINE if spaced and not named["quote"] else _WORD
    elif named["sign"]:
        bare = _PART_OF_A_PATH if before.endswith("/") else _WORD
    elif named["listed"]:
        is_pair = before.rstrip("b\\\"'").endswith("(")
        return _QUOTED.match(text, at) if is_flag or is_pair else None
    elif not is_flag or text.startswith("-", at):
        return None
    elif _TAKES_SEVERAL.search(name):
        bare = _WORDS_UP_TO_A_FLAG
    return _QUOTED.match(text, at) or bare.match(text, at)


def _secret_arguments(arguments: Sequence[str]) -> dict[int, tuple[str, str]]:
    """Finds the arguments that hold secrets.

    Maps the index of each to the prefix that may be shown, such as "--token=", and the secret that
    follows the prefix.
    """
    found: dict[int, tuple[str, str]] = {}
    flag = ""
    for at, argument in enumerate(arguments):
        name, assigns, value = argument.partition("=")
        is_first_value = bool(flag) and arguments[at - 1] == flag and not argument.startswith("--")
        is_further = _TAKES_SEVERAL.search(flag) and not re.match(r"-|.*\.py$", argument)
        logs_in = _LOGIN_BEFORE.search(" ".join(arguments[max(0, at - 8) : at])[-300:] + " ")
        if is_first_value or is_further or (logs_in and not argument.startswith("-")):
            found[at] = "", argument
        elif assigns and re.fullmatch(r"\+*[\w.-]+", name) and _may_be_secret(name):
            found[at], flag = (f"{name}=", value), ""
        else:
            flag = argument if re.fullmatch(r"-[\w.-]+", argument) and _may_be_secret(name) else ""
    return found


def masked(arguments: Sequence[str]) -> str:
    """A command line as it may be shown and stored."""
    return shlex.join(masked_words(arguments))[:_SHOWN]


def masked_words(arguments: Sequence[str]) -> list[str]:
    # Bytes that are not UTF-8 can't go into JSON as they are.
    texts = [
        raw[:_LONGEST].encode(errors="surrogateescape").decode(errors="backslashreplace")
        for raw in arguments[:_MOST_ARGUMENTS]
    ]
    secret = _secret_arguments(texts)
    return [
        without_secrets(secret[at][0] + _HIDDEN if at in secret else text)
        for at, text in enumerate(texts)
    ]


def secret_values(arguments: Sequence[str], environment: Mapping[str, str]) -> frozenset[str]:
    """The secret values in a process's arguments and environment.

    Its errors may quote these with no name beside them, so they must be masked by value.
    """
    given = [value for _, value in _secret_arguments(arguments[:_MOST_ARGUMENTS]).values()]
    given += (value for name, value in environment.items() if _may_be_secret(name))
    sure = {value for name, value in environment.items() if _is_surely_secret(name)}
    # A setting such as `--sort_key accuracy` must not take that word out of every traceback.
    return frozenset(
        value
        for value in given
        if len(value) >= 6 and not value.startswith("/")
        if value in sure or len(value) >= 16 or re.search(r"\d", value)
    )


def without_values(text: str, values: Collection[str]) -> str:
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, _HIDDEN)
    return text
