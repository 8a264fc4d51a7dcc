"""Masks secrets in free text, because recordings and reports get posted in public.

A secret is known by its shape, by the name that it is given to, or by looking random. Each pattern
starts only at the start of a word or has a bounded length, so the time is linear in the text.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from steptop.protocol import entries

MASK = "***"
MAX_SOURCE = 200  # characters of a source line that are recorded

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")

# Each keeps its first group and masks the rest.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w-])()(?:(?:hf|api_org|gsk|r8|npm|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}"
        r"|(?:gh[pousr]|github_pat|wandb_v1)_\w{20,}|(?:sk|glpat|xox[a-z])-[\w-]{16,}"
        r"|A[KS]IA[A-Z0-9]{16}|(?:AIza|ya29\.|pypi-AgE)[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)",
        r"(PRIVATE KEY-----(?:\s|\\n){0,4})[A-Za-z0-9+/][A-Za-z0-9+/=\s\\]*",
        r"(://[^/\s:@]{0,200}:)(?!\d{1,5}/)[^\s\"']{1,200}(?=@)",  # a URL's password
        r"(https?://)[^/\s:@\"']{8,200}(?=@)",  # a token in place of its user
        r"(://(?:hooks?\.[\w.-]{1,100}|hc-ping\.com|ntfy\.sh)/)[^\s\"')]+",
        r"(://[^\s\"']{1,100}?/(?:web_?hook\w{0,4}/|hooks?/|with/key/|bot(?=\d+:)))[^\s\"')]+",
        r"(\b[Bb]earer +)(?![a-z]{1,14}\b(?![.~+/=-]\w))[\w.~+/=-]+",
        r"(\bcurl [^\n]{0,200}?(?:-u|--user) [\"']?[\w.@-]{1,100}:)[^\s\"']+",
    )
]

_SECRET_WORDS = {"auth", "authorization", "cookie", "credential", "credentials", "pw", "webhook"}
_SECRET_ENDINGS = ("apikey", "authtoken", "passphrase", "passwd", "password", "secret")
# In training code, most names that end in one of these are no secrets: sort_key, next_token.
_AMBIGUOUS_WORDS = {"key", "token", "pass", "pwd", "sig", "signature"}
_SECRET_KINDS = {
    "access", "account", "admin", "anthropic", "api", "auth", "aws", "azure", "bearer", "bot",
    "comet", "db", "encryption", "github", "gitlab", "hf", "hub", "huggingface", "kaggle",
    "license", "mlflow", "mysql", "neptune", "openai", "private", "redis", "refresh", "secret",
    "session", "slack", "smtp", "ssh", "user", "wandb",
}  # fmt: skip
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OPTION = re.compile(r"--?[\w.-]+")
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)(?P<link>
        :\ ?(?:str|bytes|Final|Optional)[\w\[\]|\ ]{0,30}=\ ?   # NAME: str = value
      | (?:\\?["']\]?)?\ {0,40}(?:[=!:]?=|:)[\ \t]{0,40}
      | ["'],\ ?(?:type=str,\ ?)?(?:default=)?(?=["'][^-])      # getenv("NAME", "value")
      | \ +(?=[^\s-])                                           # --name value
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:\(["'][^"'\n]{0,100}["'],\ ?)?[bfru]?(?P<quote>\\?["'])  # also auth=("me", "value")
            (?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n]))*)
      | (?:(?:Bearer|Basic|Token)\ )?(?P<bare>[^\s&;,"')}]+)""",
    re.VERBOSE,
)
_PEEK = 200  # characters by which a value is judged
_NO_VALUE = re.compile(r"(?i:none|null|true|false|str|bearer \W.*)?|\$?\{[^\"]*|\$[A-Z_(].*|<.*>")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*[(\[].*|[a-z_]+(?:\.[a-z_]+|\.[A-Z_]+)+|[(\[].*")
_OPAQUE = re.compile(r"[A-Za-z0-9]{8,}")
_PLAIN_WORD = re.compile(r"(?:[A-Z]?[a-z]{2,15}){1,2}\d{0,3}[a-z]?|[A-Z]{1,15}|\d+")

_LONG = re.compile(r"(?<![\w+/-])[\w+/-]{20,}={0,2}", re.ASCII)
_HEX = re.compile(r"[0-9a-f]+|[0-9A-F]+")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SPEAKABLE = re.compile(r"(?=.{0,3}[AEIOUaeiouy])(?!.*[^AEIOUaeiouy]{5})[A-Za-z][a-z]{2,15}")
_HASH_BEFORE = re.compile(r"(?i:commit|rev|revision|sha\d*|hash|md5|checksum)\W{1,5}\Z|[@\\]\Z")
_SUFFIX = re.compile(r"\.[a-z]")


def mask(text: str) -> str:
    """The text with ``***`` for each secret. A coloured line that holds one loses its colours."""
    if "\x1b" in text:
        text = "".join(_mask_coloured(line) for line in text.splitlines(keepends=True))
    return _LONG.sub(_mask_random, _mask_evident(text))


def mask_name(name: str) -> str:
    """A run's name may look random, as a commit's hash does, and the run is found by it."""
    return _mask_evident(name)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line. An option's value is one argument, whatever it holds."""
    masked = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, equals, value = argument.partition("=")
        if _OPTION.fullmatch(before) and argument[:2] != "--" and _is_secret(before, argument):
            masked.append(MASK)
        elif equals and _OPTION.fullmatch(option) and _is_secret(option, value):
            masked.append(f"{option}={MASK}")
        elif _HEX.fullmatch(argument) and _HASH_BEFORE.search(f"{before} "):
            masked.append(argument)
        else:
            masked.append(mask(argument))
    return masked


def mask_entry(entry: entries.Entry) -> entries.Entry:
    """The entry with all its free text masked. Masking it again changes nothing."""
    match entry:
        case entries.Stretch():  # by far the commonest
            return entry
        case entries.RunInfo():
            return replace(entry, name=mask_name(entry.name), command=mask_arguments(entry.command))
        case entries.RankInfo():
            reasons = {probe: mask(why) for probe, why in entry.probes_off.items()}
            return replace(entry, probes_off=reasons)
        case entries.Site():
            return replace(entry, text=mask(entry.text)[:MAX_SOURCE])
        case entries.Output() | entries.Notice():
            return replace(entry, text=mask(entry.text))
        case entries.Compilation(reason=str(reason)):
            return replace(entry, reason=mask(reason))
        case entries.Condition():
            return replace(entry, detail=mask(entry.detail))
        case entries.BatchContents():
            tensors = [replace(tensor, name=mask(tensor.name)) for tensor in entry.tensors]
            return replace(entry, tensors=tensors)
        case entries.GilHeld():
            return replace(entry, thread=mask(entry.thread))
        case entries.ModuleTimes():
            return replace(entry, modules=[replace(m, name=mask(m.name)) for m in entry.modules])
        case entries.OutOfMemory():
            largest = entry.largest and mask(entry.largest)
            return replace(entry, message=mask(entry.message), largest=largest)
        case entries.Holder():
            return replace(entry, name=mask(entry.name))
        case entries.Profile():
            return replace(entry, gaps=[replace(gap, doing=mask(gap.doing)) for gap in entry.gaps])
        case entries.Failed():
            text = entry.traceback and mask(entry.traceback)
            return replace(entry, message=mask(entry.message), traceback=text)
        case entries.Saved():
            return replace(entry, path=mask(entry.path))
        case entries.Alert():
            return replace(entry, message=mask(entry.message))
        case entries.RankEnded(error=str(error)):
            return replace(entry, error=mask(error))
    return entry


def _mask_coloured(line: str) -> str:
    bare = _ESCAPE.sub("", line).replace("\x1b", "")
    masked = mask(bare)
    return line if masked == bare else masked


def _mask_evident(text: str) -> str:
    for shape in _SHAPES:
        text = shape.sub(rf"\1{MASK}", text)
    kept, position = [], 0
    for named in _NAMED.finditer(text):
        if named.start() >= position and (span := _secret_after(named)):
            kept += [text[position : span[0]], MASK]
            position = span[1]
    return "".join(kept) + text[position:]


def _secret_after(named: re.Match[str]) -> tuple[int, int] | None:
    """Where the value of an assignment or option lies, if it is a secret."""
    text, name, link = named.string, named["name"], named["link"]
    is_option = name.startswith("-")
    if not is_option and (link.isspace() or ("," in link and not name.isupper())):
        return None
    if not (value := _VALUE.match(text, named.end(), named.end() + _PEEK)):
        return None
    part = "quoted" if value["quote"] else "bare"
    if part == "bare" and not is_option and _is_code(name, link, value[part]):
        return None
    in_query = text.endswith(("?", "&"), 0, named.start())
    if not _is_secret(f"--{name}" if in_query else name, value[part]):
        return None
    return (_VALUE.match(text, named.end()) or value).span(part)


def _is_code(name: str, link: str, value: str) -> bool:
    """Whether an unquoted value only says where the secret is: ``password=args.password``."""
    if _EXPRESSION.fullmatch(value):
        return True
    if not value.replace("_", "").isalpha():
        return False
    spaced = link.endswith("= ") and ("_" in value or not name.isupper())
    return spaced or _last_word(value) == _last_word(name)


def _last_word(name: str) -> str:
    return "".join(_WORD.findall(name)[-1:]).lower()


def _is_secret(name: str, value: str) -> bool:
    *kinds, last = [word.lower() for word in _WORD.findall(name)] or [""]
    if last in ("url", "id") and kinds[-1:] in (["webhook"], ["key"]):
        *kinds, last = kinds
    if last in _SECRET_WORDS or last.endswith(_SECRET_ENDINGS):
        return not _NO_VALUE.fullmatch(value)
    if last not in _AMBIGUOUS_WORDS or _NO_VALUE.fullmatch(value):
        return False
    if not _SECRET_KINDS.isdisjoint(kinds[-2:]) or (not kinds and name.startswith("-")):
        return True
    return any(not _PLAIN_WORD.fullmatch(word) for word in _OPAQUE.findall(value))


def _mask_random(found: re.Match[str]) -> str:
    text, run = found.string, found[0]
    if _SUFFIX.match(text, found.end()):  # a file's or a host's name
        return run
    if _HASH_BEFORE.search(text, max(found.start() - 16, 0), found.start()):
        return run
    words = re.findall(r"[A-Za-z0-9]+", run)
    longest = max(words, key=len, default="")
    if "/" in run:  # a path, unless all of it is base64
        base64 = len(run) >= 40 and not {"_", "-"} & set(run) and not _HEX.fullmatch(longest)
        secret = base64 and len(longest) >= 12 and _looks_random("".join(words))
    elif _HEX.fullmatch(longest):
        secret = len(run) >= 32 and run == longest and not run.isdigit() and not run.isalpha()
    else:
        secret = len(longest) >= (14 if len(run) >= 32 else 20) and _looks_random(longest)
    return MASK if secret else run


def _looks_random(word: str) -> bool:
    """Letters, capitals and digits alternate more often than in a name made of words."""
    pieces = _PIECE.findall(word)
    in_words = sum(len(piece) for piece in pieces if _SPEAKABLE.fullmatch(piece))
    return len(pieces) > len(word) / 4 and in_words < 0.6 * len(word)
