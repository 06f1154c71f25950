"""What the text of a cell stands for: a number, a missing value or a label."""

import functools
import math
import unicodedata
from collections.abc import Hashable

_MISSING_WORDS = ["", "?", "na", "n/a", "#n/a", "null"]
_WORDS: dict[str, float] = dict.fromkeys(_MISSING_WORDS, math.nan) | {"true": 1, "false": 0}
# Enough for 128-bit integers. Longer ones are read as floats.
_MOST_DIGITS = 39


@functools.lru_cache(maxsize=4096)
def parse_number(cell: str) -> float | None:
    """Returns the cell's number, NaN for a missing value, or None for any other word.

    A whole number keeps every digit, and a comma is taken for a decimal mark.
    """
    text = cell.strip().lower()
    if text in _WORDS:
        return _WORDS[text]
    if "_" in text:  # Python would read 2020_01 as 202001.
        return None
    try:
        if text.lstrip("+-").isdecimal() and len(text) <= _MOST_DIGITS:
            return int(text)
        return float(text.replace(",", "."))
    except ValueError:
        return None


def normalise_label(label: Hashable) -> str | float:
    """Returns one value for all labels that differ only in case, outer spaces or notation."""
    text = str(label)
    number = parse_number(text)
    if number is None or math.isnan(number):
        return fold_text(text)
    return number


def fold_text(text: str) -> str:
    """Returns one text for all that differ only in case, outer spaces or how accents are stored."""
    return unicodedata.normalize("NFC", text.strip().casefold())
