"""Grids of images, heat maps and sequence logos, drawn with matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jrbm.runtime import checks
from jrbm.runtime.checks import import_extra

MOST_LABELS = 40
# Neither is in a colour map that is used here.
_UNKNOWN, _GUTTER = "#f2c14e", "#3d7068"
# Of the tallest stack. A shorter letter cannot be seen, and would only slow the drawing.
_LEAST_HEIGHT = 0.004


def tile(rows: np.ndarray, shape: tuple[int, int] | None, columns: int | None) -> np.ndarray:
    """Each row as an image, shaped `(grid rows, height, grid columns, width)`."""
    count, width = rows.shape
    side = math.isqrt(width)
    shape = (side, side) if shape is None else shape
    if np.shape(shape) != (2,) or min(shape) < 1 or math.prod(shape) != width:
        tall = max(n for n in range(1, side + 1) if width % n == 0)
        raise ValueError(
            f"An image shape of {shape} does not fit a layer of {width} units. "
            f"Pass shape=(height, width) with that product, as in shape=({tall}, {width // tall})."
        )
    columns = checks.check_count(math.ceil(count**0.5) if columns is None else columns, "columns")
    images = np.pad(rows.astype(float), ((0, -count % columns), (0, 0)), constant_values=np.nan)
    return images.reshape(-1, columns, *shape).transpose(0, 2, 1, 3)


def draw_grid(
    ax: Any, grid: np.ndarray, count: int, colours: str, limits: tuple[float, float]
) -> Any:
    """Gutters are thin lines, so they take no pixel from the data. Returns the image."""
    rows, height, columns, width = grid.shape
    image = ax.imshow(
        grid.reshape(rows * height, -1), colours, clim=limits, interpolation="nearest"
    )
    image.set_cmap(image.get_cmap().with_extremes(bad=_UNKNOWN))
    xs, ys = np.arange(columns + 1) * width - 0.5, np.arange(rows + 1) * height - 0.5
    last = count - (rows - 1) * columns
    if last < columns:  # Spare places are not unknown cells.
        ax.fill_between(xs[[last, -1]], *ys[-2:], color=ax.figure.get_facecolor(), linewidth=0)
    style = {"color": _GUTTER, "linewidth": min(1.0, 12 / max(rows, columns)), "clip_on": False}
    ax.vlines(xs, ys[0], np.where(np.arange(columns + 1) <= last, ys[-1], ys[-2]), **style)
    ax.hlines(ys, xs[0], np.where(np.arange(rows + 1) < rows, xs[-1], xs[last]), **style)
    ax.set(xlim=xs[[0, -1]], ylim=ys[[-1, 0]])
    ax.set_axis_off()
    return image


def draw_heat_map(
    ax: Any, weights: np.ndarray, widths: np.ndarray, limit: float, names: Sequence[Sequence[str]]
) -> Any:
    """`names` has each column's name, and then its labels if it has any. Returns the image."""
    style = {"clim": (-limit, limit), "aspect": "auto", "interpolation": "nearest"}
    image, ends = ax.imshow(weights, "RdBu_r", **style), np.cumsum(widths)
    labels = [f"{name}: {x}" if own else name for name, *own in names for x in own or [""]]
    places: Any = np.arange(len(labels))
    if not len(labels) == ends[-1] <= MOST_LABELS:
        places, labels = ends - (widths + 1) / 2, [name for name, *_ in names]
    every, turned = math.ceil(len(labels) / MOST_LABELS), 90 * (max(map(len, labels)) > 1)
    ax.set_xticks(places[::every], labels[::every], rotation=turned, parse_math=False)
    if widths.max() > 1:
        ax.vlines(ends[:-1] - 0.5, -0.5, len(weights) - 0.5, color="black", linewidth=0.6)
    ax.set(xlabel="column", ylabel="hidden unit")
    return image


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
