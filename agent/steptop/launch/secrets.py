"""Masks what looks like a secret in a command line, which is recorded and may be passed around."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"

_SECRET_WORDS = {
    "apikey", "auth", "authorization", "credential", "credentials", "passphrase", "passwd",
    "password", "pwd", "secret", "token",
}  # fmt: skip
# In training scripts, most names that end in "key" or "token" are not secrets.
_KINDS_OF_KEY = {"access", "account", "api", "license", "private", "secret", "ssh", "wandb"}
_KINDS_OF_TOKEN = {"bos", "cls", "eos", "mask", "pad", "per", "sep", "unk"}

_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?(?:=|: ?))""")
_OPTION_IN_TEXT = re.compile(r"(?<!\S)(--?[\w.-]+)( +)(?=[^\s-])")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Bearer|Basic) )?[^\s&;,}]+""")
_URL_USER = re.compile(r"(?<=://)([^/\s:@]*:)?[^/\s]+(?=@)")
_WELL_KNOWN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)


def mask(arguments: Sequence[str]) -> list[str]:
    masked = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if _is_secret_option(before) and not argument.startswith("--"):
            masked.append(MASK)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and _is_secret(name) and name[0] == "-":
            masked.append(f"{name}={MASK}")
        else:
            masked.append(_mask_text(argument))
    return masked


def _is_secret_option(argument: str) -> bool:
    return bool(re.fullmatch(r"--?[\w.-]+", argument)) and _is_secret(argument)


def _is_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words:
        return False
    *kinds, last = words
    if last == "key":
        return not kinds or not _KINDS_OF_KEY.isdisjoint(kinds)
    if last == "token":
        return _KINDS_OF_TOKEN.isdisjoint(kinds)
    return last in _SECRET_WORDS or last in ("sig", "signature") or last.endswith("password")


def _mask_text(text: str) -> str:
    """An argument may hold a shell command, JSON, a URL or a configuration override."""
    text = _URL_USER.sub(lambda found: (found[1] or "") + MASK, _WELL_KNOWN.sub(MASK, text))
    for pattern in (_ASSIGNMENT, _OPTION_IN_TEXT):
        for found in reversed(list(pattern.finditer(text))):
            if _is_secret(found[1]) and (value := _VALUE.match(text, found.end())):
                text = text[: value.start()] + MASK + text[value.end() :]
    return text
