"""What a cell of text stands for."""

import functools
import math
from typing import Any

_WORDS = dict.fromkeys(["", "na", "n/a", "#n/a", "null"], math.nan) | {"true": 1.0, "false": 0.0}


@functools.lru_cache(maxsize=4096)
def number_in(cell: str) -> float | None:
    """NaN for a missing value, and None for any other word."""
    text = cell.strip().lower()
    try:
        # A comma can be left in a cell only as a decimal mark.
        return _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        return None


def loosely(label: Any) -> Any:
    """The same for labels that differ only in case, in spaces around them, or in notation."""
    number = number_in(text := str(label))
    return text.strip().casefold() if number is None or math.isnan(number) else number
