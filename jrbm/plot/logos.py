"""Sequence logos: the weights of categorical columns, drawn as stacks of letters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jrbm.runtime.checks import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.path import Path

# Rows and columns are 1 apart, and these sizes leave a gap between neighbours.
_TALLEST_STACK = 0.47
_LETTER_WIDTH = 0.9
# A shorter letter cannot be seen, and would only slow the drawing.
_LEAST_HEIGHT = 0.004
# A glyph's box is at least this wide for its height, so that an I stays narrow.
_LEAST_ASPECT = 0.6


def draw_logos(ax: "Axes", weights: np.ndarray, alphabet: Sequence[str]) -> None:
    """Draws a logo for each unit, that of unit `i` along `y = -i`.

    Letters that a unit favours are stacked above its line, and the others below it, with the
    tallest outermost.

    Args:
        ax: The axes to draw on.
        weights: The weights, shaped `(units, columns, categories)`.
        alphabet: A letter for each category.
    """
    num_units, num_columns, _ = weights.shape
    # A constant in a column's weights only shifts the hidden bias.
    weights = weights - weights.mean(2, keepdims=True)
    stack_heights = np.maximum(weights, 0).sum(2)
    tallest = float(stack_heights.max()) or 1.0
    glyphs = [_glyph(str(letter)) for letter in alphabet]

    path_class = import_extra("matplotlib.path", "plot").Path
    letters = []
    codes = []
    for unit, column in np.ndindex(num_units, num_columns):
        heights = _TALLEST_STACK * weights[unit, column] / tallest
        for code, bottom in _stack(heights).items():
            size = (_LETTER_WIDTH, abs(heights[code]))
            corner = (column - _LETTER_WIDTH / 2, bottom - unit)
            vertices = np.asarray(glyphs[code].vertices) * size + corner
            letters.append(path_class(vertices, glyphs[code].codes))
            codes.append(code)

    colour_maps = import_extra("matplotlib", "plot").colormaps
    palette = colour_maps["tab10" if len(glyphs) <= 10 else "tab20"]
    colours = palette(np.array(codes, int) % palette.N)
    collections = import_extra("matplotlib.collections", "plot")
    ax.add_collection(collections.PathCollection(letters, facecolors=colours, linewidths=0))
    ax.hlines(-np.arange(num_units), -0.5, num_columns - 0.5, color="grey", linewidth=0.4)
    ax.set(xlim=(-0.5, num_columns - 0.5), ylim=(0.5 - num_units, 0.5))
    ax.set(xlabel=f"column (the tallest stack is a weight of {tallest:.3g})", ylabel="hidden unit")
    ax.locator_params("x", integer=True)


def _stack(heights: np.ndarray) -> dict[int, float]:
    """Stacks letters of those signed heights, and returns each visible one's bottom by code."""
    bottoms = {}
    top_of_stack = 0.0
    bottom_of_stack = 0.0
    for code in np.argsort(np.abs(heights)):
        if heights[code] > 0:
            bottom = top_of_stack
            top_of_stack += heights[code]
        else:
            bottom_of_stack += heights[code]
            bottom = bottom_of_stack
        if abs(heights[code]) > _LEAST_HEIGHT:
            bottoms[int(code)] = bottom
    return bottoms


def _glyph(text: str) -> "Path":
    """Returns the outline of some text, stretched over the unit square."""
    # A dollar would start mathematics, and a blank has no outline.
    printable = text.replace("$", r"\$").strip() or "_"
    text_path_class = import_extra("matplotlib.textpath", "plot").TextPath
    outline = text_path_class((0, 0), printable, prop="DejaVu Sans:bold")
    box = outline.get_extents()
    size = np.maximum(box.size, [_LEAST_ASPECT * box.height, 0])
    vertices = (outline.vertices - box.min + (size - box.size) / 2) / size
    return import_extra("matplotlib.path", "plot").Path(vertices, outline.codes)
