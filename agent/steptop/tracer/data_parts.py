"""Says from a stack which part of the making of a batch it shows. It reads only code, no object."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from steptop.protocol import data_kinds as kinds
from steptop.tracer.sites import STDLIB, Sites
from steptop.tracer.stacks import Position

_LOADER = re.compile(
    r"/torch/utils/data/(dataloader|_utils/(fetch|worker))\.py$"
    r"|/torchdata/stateful_dataloader/(stateful_dataloader|worker)\.py$"
)
_OURS = re.compile(r"/steptop/(tracer|system)/")
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)")
_CLASS = re.compile(r"\s*class\s+(\w+)")

_DECODERS = re.compile(
    r"/PIL/(ImageFile|\w+ImagePlugin)\.py|/torchvision/io/|/torchcodec/|/torchaudio/(io|_backend)/"
    r"|/(imageio|skimage/io|tifffile|decord|av|pydicom|nibabel|audioread|json|yaml|xml)/"
    r"|/(soundfile|turbojpeg|gzip|bz2|lzma|_compression|pickle|csv)\.py|/compression/"
)
_READERS = re.compile(
    r"/(h5py|lmdb|zarr|fsspec|botocore|requests|urllib3?|httpx|http|pyarrow|rasterio|pandas/io)/"
    r"|/zipfile|/(tarfile|socket|ssl|torch/serialization)\.py|/numpy/lib/_?(npyio|format)"
)
# A function that is written in C has no frame, so only the line that calls it tells.
_DECODING_CALL = re.compile(r"\b(imread|imdecode|decompress|pickle\.loads?)\(")
_READING_CALL = re.compile(r"(?<![\w.])(open|read)\(|\.(read|readinto|readlines?|recv)\(")

_CALLED = frozenset({"__call__", "forward"})
# What the base classes of torchvision, albumentations and kornia call on the transform itself.
_DISPATCHED = re.compile(r"_?(transform|(make|get)_params\w*|apply(_transform|_to_\w+)?)$")
_NOT_TRANSFORMS = frozenset({"torch", "numpy", "pandas", "PIL", "scipy", "stdlib"})
_GIVES_SAMPLES = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__"})
_AWAITS_WORKERS = frozenset({"wait", "select", "_poll", "poll", "join"})


class Part(NamedTuple):
    """A place in the making of a batch. See ``DataTime``."""

    kind: str
    name: str
    site: int = 0
    inner: int = 0


class _Code(NamedTuple):
    path: str
    function: str
    owner: str  # its class, if it is a method
    package: str
    of_loader: bool
    ours: bool
    kind: str  # decoding or reading, if its whole module does that


class _Call(NamedTuple):
    code: _Code
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.code.path, self.line)

    @property
    def name(self) -> str:
        code = self.code
        is_nameless = code.owner and code.function.startswith("<")  # a comprehension, say
        return code.owner if is_nameless else ".".join(filter(None, (code.owner, code.function)))


def part_of(positions: Sequence[Position], sites: Sites) -> Part | None:
    """None outside a loader, and while it only waits for its workers or for work."""
    calls: list[_Call] = []  # outermost first, from the loader's first frame
    for code, _, line in reversed(positions):
        if code.co_name == "_worker_loop":  # a forked worker has its parent's frames above that
            calls.clear()
        if calls or _is_loaders(code.co_filename):
            calls.append(_Call(_described(code), line or 0))
    calls = [call for call in calls if not call.code.ours]
    first = next((n for n, call in enumerate(calls) if not call.code.of_loader), len(calls))
    loaders, inside = calls[:first], calls[first:]
    functions = {call.code.function for call in loaders}
    users = next((call for call in reversed(inside) if sites.is_users(call.code.path)), None)

    if "_next_index" in functions:
        kind, name, telling = kinds.SAMPLER, *_sampler(inside, users)
    elif "fetch" in functions and "collate_fn" in loaders[-1].text:
        kind, name, telling = kinds.COLLATION, *_collator(inside)
    elif "fetch" in functions:
        kind, name, telling = _in_dataset(inside or loaders[-1:], users)
    elif inside and ("create_fetcher" in functions or "init_fn(" in loaders[-1].text):
        kind, name, telling = kinds.START, inside[0].name, users or inside[0]
    elif functions & {"_get_data", "_process_data"} and not _awaits_workers(inside):
        kind, name, telling = kinds.HAND_OVER, "receiving", None
    elif inside and "pin_memory" in inside[0].code.function:
        kind, name, telling = kinds.HAND_OVER, "pinning", None
    else:
        return None
    site, inner = _site(users, sites), _site(None if telling is users else telling, sites)
    return Part(kind, name, site, inner)


def _site(call: _Call | None, sites: Sites) -> int:
    return sites.at(call.code.path, call.line, call.code.function) if call else 0


def _awaits_workers(inside: list[_Call]) -> bool:
    """A tensor's descriptor is fetched from its worker, and that wait is part of the hand-over."""
    functions = [call.code.function for call in inside]
    rebuilds = any(name.startswith("rebuild") for name in functions)
    return not rebuilds and not _AWAITS_WORKERS.isdisjoint(functions)


def _sampler(inside: list[_Call], users: _Call | None) -> tuple[str, _Call | None]:
    samplers = (call for call in reversed(inside) if call.code.function in _GIVES_SAMPLES)
    own = next((call for call in samplers if not _gives_items(call)), None)
    return (own.code.owner or own.code.function if own else ""), users or own


def _gives_items(call: _Call) -> bool:
    """A dataset or a tensor that the sampler reads."""
    return call.code.function.startswith("__getitem") or call.code.owner == "Tensor"


def _collator(inside: list[_Call]) -> tuple[str, _Call | None]:
    """The innermost object that is called one, since trainers wrap theirs; else the collate_fn."""
    if not inside:
        return "", None
    objects = (call for call in reversed(inside) if "collat" in call.code.owner.lower())
    code = next(objects, inside[0]).code
    own = [call for call in inside if call.code.path == code.path]
    return code.owner or code.function, own[-1]


def _in_dataset(inside: list[_Call], users: _Call | None) -> tuple[str, str, _Call | None]:
    """Decoding comes first, since a library may put it off until a transform needs the pixels."""
    innermost = inside[-1]
    library = next((call for call in inside if call.code.kind and call is not users), None)
    if _READING_CALL.search(innermost.text) and (innermost is users or not _unpacks(innermost)):
        return kinds.READING, "", innermost
    if library and (users is None or inside.index(library) > inside.index(users)):
        decoder = next((call for call in inside if call.code.kind == kinds.DECODING), library)
        return decoder.code.kind, _library(decoder.code), decoder
    if called := _DECODING_CALL.search(innermost.text):
        return kinds.DECODING, called[1], innermost
    if transform := _transform(inside):
        return kinds.TRANSFORM, transform.code.owner, transform
    if opening := next(filter(_opens_image, inside), None):
        return kinds.DECODING, "PIL", opening
    if users:
        return kinds.LINE, users.name, None
    givers = (call for call in reversed(inside) if call.code.function in _GIVES_SAMPLES)
    own = next((call for call in givers if call.code.package not in _NOT_TRANSFORMS), None)
    own = own or next((call for call in inside if call.code.owner != "Subset"), inside[0])
    return kinds.LINE, own.name, own


def _opens_image(call: _Call) -> bool:
    return call.code.package == "PIL" and call.code.function in ("open", "convert")


def _unpacks(call: _Call) -> bool:
    """To read from a decompressor is to decode."""
    return call.code.kind == kinds.DECODING and call.code.package != "PIL"


def _library(code: _Code) -> str:
    if code.package != "stdlib":
        return code.package
    return code.path.removeprefix(STDLIB).strip("/").split("/")[0].removesuffix(".py")


def _transform(inside: Iterable[_Call]) -> _Call | None:
    """The innermost object that was called, and so not the Compose around it."""
    found = None
    for call in inside:
        code = call.code
        is_called = code.function in _CALLED or (found and _DISPATCHED.match(code.function))
        if is_called and code.owner and code.package not in _NOT_TRANSFORMS:
            found = call
    return found


@lru_cache(maxsize=4096)
def _is_loaders(path: str) -> bool:
    return _LOADER.search(path) is not None


def _described(code: CodeType) -> _Code:
    return _describe(code.co_filename, code.co_name, code.co_firstlineno)


@lru_cache(maxsize=4096)
def _describe(path: str, function: str, first_line: int) -> _Code:
    installed = _PACKAGE.search(path)
    package = (
        installed[1] if installed else "stdlib" if path.startswith((STDLIB, "<frozen")) else ""
    )
    kind = kinds.DECODING if _DECODERS.search(path) else ""
    kind = kind or (kinds.READING if _READERS.search(path) else "")
    owner, ours = _owner(path, first_line), _OURS.search(path) is not None
    return _Code(path, function, owner, package, _is_loaders(path), ours, kind if package else "")


def _owner(path: str, first_line: int) -> str:
    """The class in which a function is defined. Python 3.10 does not keep that with its code."""
    depth = None
    for line in reversed(linecache.getlines(path)[:first_line]):
        bare = line.lstrip()
        indent = len(line) - len(bare)
        if depth is None:
            depth = indent
        elif indent < depth and bare.startswith(("class ", "def ", "async def ")):
            if found := _CLASS.match(line):
                return found[1]
            depth = indent
        if not depth:
            break
    return ""
