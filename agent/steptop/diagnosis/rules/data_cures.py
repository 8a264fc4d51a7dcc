"""Words for the part of a batch that takes longest, and the cure for it where one is known."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from steptop import units
from steptop.diagnosis.rules.advice import CACHE_CATCH
from steptop.diagnosis.rules.context import RuleContext
from steptop.model.data_parts import DataPart
from steptop.protocol import data_kinds as kinds

LEADS = 0.25  # of a batch's time, from which one part is pointed at
NAMED = 0.1
MOST_NAMED = 3

_RANDOM_CATCH = "It then draws other random numbers, so a seeded run will differ."
_PIXELS_CATCH = f"The pixels will differ slightly. {CACHE_CATCH}"


class Cure(NamedTuple):
    """What to do about a part, and what that risks."""

    advice: str
    catch: str = CACHE_CATCH


# By a part's kind, and a pattern in its name or its lines. The first that fits is given.
_CURES: tuple[tuple[str, str, Cure], ...] = (
    (kinds.DECODING, r"\((gzip|bz2|lzma|_?compression|nibabel)\)", Cure(
        "Store the data uncompressed, or in pieces that are compressed singly: "
        "to reach a place in a compressed file, all before it is unpacked.",
        "It takes more disk space.",
    )),
    (kinds.DECODING, r"\((PIL|torchvision|imageio|skimage|imread|imdecode)\)", Cure(
        "Store the images no larger than training needs, so that there is less to decode.",
        _PIXELS_CATCH,
    )),
    (kinds.DECODING, "", Cure("Decode once, ahead of training, and store arrays.")),
    (kinds.READING, r"\bh5py\.File\(", Cure(
        "Open the file once in each worker, at its first sample, and keep it open.",
        "A file that is opened before the workers start must not be shared with them.",
    )),
    (kinds.READING, r"\b(np|numpy|torch)\.load\(", Cure(
        "If a sample is only a part of the file, map the file and do not load it: "
        'mmap_mode="r" in NumPy, mmap=True in torch.',
        "Copy a mapped array before you change it.",
    )),
    (kinds.READING, r"\(pandas\)", Cure("Read the table once, when the dataset is made.")),
    (kinds.TRANSFORM, r"Tokenizer", Cure("Tokenize once, ahead of training.")),
    (kinds.TRANSFORM, r"^Resize\b", Cure("Store the images resized.", _PIXELS_CATCH)),
    (kinds.TRANSFORM, r"^ColorJitter\b.*adjust_hue", Cure(
        "Shifting the hue is the costliest part of ColorJitter: leave that out, "
        "or crop and shrink the image first.",
        "Either changes the augmentation.",
    )),
    (kinds.LINE, r"\.i?loc\[", Cure(
        "Take the columns out of the DataFrame once, with to_numpy(), and index those.",
        "Check that the dtypes stay as they are.",
    )),
    (kinds.LINE, r"\bdeepcopy\(", Cure(
        "Copy only the fields that the sample changes.",
        "A field that is changed without a copy stays changed in later epochs.",
    )),
)  # fmt: skip


def leading(parts: Sequence[DataPart]) -> DataPart | None:
    """The longest, if it stands out and is more than time that could not be placed."""
    stands_out = parts and parts[0].share >= LEADS and parts[0].kind != kinds.UNPLACED
    return parts[0] if stands_out else None


def named(case: RuleContext, part: DataPart) -> str:
    """``ColorJitter (transforms.py:1281)``, or a line of the dataset with its code."""
    site = part.site or part.inner
    if not site or site not in case.host.sites:
        return part.name
    place = units.short_place(case.host.where(site))
    return (
        f"`{case.code(site)}` at {place}" if part.kind == kinds.LINE else f"{part.name} at {place}"
    )


def shares(case: RuleContext, parts: Sequence[DataPart], whole: str = "a batch's time") -> str:
    """A sentence on the longest few, or nothing."""
    shown = [part for part in parts[:MOST_NAMED] if part.share >= NAMED]
    if not shown:
        return ""
    rest = [
        f"{units.share(part.share)} to "
        + (named(case, part) if part.kind == kinds.LINE else part.name)
        for part in shown[1:]
    ]
    first = f"About {units.share(shown[0].share)} of {whole} goes to {named(case, shown[0])}"
    return ", ".join([first, *rest]) + "."


def cure(case: RuleContext, part: DataPart) -> Cure | None:
    words = f"{part.name} {case.code(part.site)} {case.code(part.inner)}"
    if part.kind in (kinds.READING, kinds.DECODING, kinds.LINE) and (part.blocked or 0) > 0.5:
        return Cure(
            "If samples wait for a disk or the network, copy them to a local disk, "
            "or pack many into one file.",
            "A copy takes disk space, and packed samples are shuffled less freely.",
        )
    known = (cure for kind, sign, cure in _CURES if kind == part.kind and re.search(sign, words))
    if found := next(known, None):
        return found
    if part.kind == kinds.TRANSFORM:
        later = ", or on whole batches on the device" if case.on_device else ""
        return Cure(
            f"Apply {part.name} ahead of training if it is not random; "
            f"otherwise on a smaller input{later}.",
            f"{CACHE_CATCH} {_RANDOM_CATCH}",
        )
    if part.kind == kinds.LINE:
        return Cure("Make that line quicker, or do its work once, ahead of training.")
    return None
