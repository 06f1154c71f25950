"""Sequence logos, drawn with matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jrbm._base import import_extra

# Of the tallest stack. A shorter letter cannot be seen, and would only slow the drawing.
_LEAST_HEIGHT = 0.004


def _glyph(text: str) -> Any:
    """The outline of some text, stretched over the unit square."""
    path = import_extra("matplotlib.textpath", "plot").TextPath(
        (0, 0), text.replace("$", r"\$").strip() or "_", prop="DejaVu Sans:bold"
    )
    box = path.get_extents()
    size = np.maximum(box.size, [0.6 * box.height, 0])  # An I stays narrow.
    outline = import_extra("matplotlib.path", "plot").Path
    return outline((path.vertices - box.min + (size - box.size) / 2) / size, path.codes)


def draw_logos(ax: Any, weights: np.ndarray, alphabet: Sequence[str]) -> float:
    """One logo in each row, for weights shaped `(units, columns, categories)` that sum to 0.

    Letters that a unit favours are stacked above its line, with the tallest outermost. Returns the
    weight that a stack of half a row stands for.
    """
    glyphs = [_glyph(str(letter)) for letter in alphabet]
    tallest = float(np.maximum(weights, 0).sum(2).max()) or 1.0
    paths, codes = [], []
    for unit, column in np.ndindex(weights.shape[:2]):
        heights, ends = 0.47 * weights[unit, column] / tallest, [0.0, 0.0]
        for code in np.argsort(np.abs(heights)):
            height, side = heights[code], int(heights[code] > 0)
            ends[side] += height
            if abs(height) > _LEAST_HEIGHT:
                corner = column - 0.45, -unit + ends[side] - max(height, 0)
                outline = glyphs[code].vertices * (0.9, abs(height)) + corner
                paths.append(type(glyphs[code])(outline, glyphs[code].codes))
                codes.append(code)
    palette = import_extra("matplotlib", "plot").colormaps[
        "tab10" if len(glyphs) <= 10 else "tab20"
    ]
    colours = palette(np.array(codes, int) % palette.N)
    collection = import_extra("matplotlib.collections", "plot").PathCollection
    ax.add_collection(collection(paths, facecolors=colours, linewidths=0))
    ax.hlines(-np.arange(len(weights)), -0.5, weights.shape[1] - 0.5, color="grey", linewidth=0.4)
    ax.set(xlim=(-0.5, weights.shape[1] - 0.5), ylim=(0.5 - len(weights), 0.5))
    return tallest
