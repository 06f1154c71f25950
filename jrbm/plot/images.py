"""Rows of numbers drawn as a grid of images, or as one heat map with named columns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jrbm.runtime.checks import check_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

# More ticks than this would overlap along the width of a figure.
_MOST_TICKS = 40
# Neither colour is in a colour map that is used here.
_UNKNOWN_COLOUR = "#f2c14e"
_GUTTER_COLOUR = "#3d7068"
# The gutters of a grid are at most one point wide each, and so many points together.
_TOTAL_GUTTER_WIDTH = 12


class ImageGrid(NamedTuple):
    """Images side by side, in rows.

    Attributes:
        pixels: Their values, shaped `(grid rows, height, grid columns, width)`.
        num_images: How many places hold an image. The rest of the last row is NaN.
    """

    pixels: np.ndarray
    num_images: int


def make_grid(rows: np.ndarray, shape: tuple[int, int] | None, columns: int | None) -> ImageGrid:
    """Lays out each row of a matrix as an image of that shape, with `columns` images side by side.

    By default both the images and the grid are square.
    """
    num_images, num_pixels = rows.shape
    side = math.isqrt(num_pixels)
    if shape is None:
        shape = (side, side)
    if np.shape(shape) != (2,) or min(shape) < 1 or math.prod(shape) != num_pixels:
        height = max(size for size in range(1, side + 1) if num_pixels % size == 0)
        raise ValueError(
            f"An image shape of {shape} does not fit a layer of {num_pixels} units. Pass "
            f"shape=(height, width) with that product, as in shape=({height}, "
            f"{num_pixels // height})."
        )
    if columns is None:
        columns = math.ceil(math.sqrt(num_images))
    columns = check_count(columns, "columns")
    num_spare = -num_images % columns
    padded = np.pad(rows.astype(float), ((0, num_spare), (0, 0)), constant_values=np.nan)
    return ImageGrid(padded.reshape(-1, columns, *shape).transpose(0, 2, 1, 3), num_images)


def draw_grid(
    ax: "Axes", grid: ImageGrid, colour_map: str, limits: tuple[float, float]
) -> "AxesImage":
    """Draws a grid, with `limits` at the ends of the colour map, and returns matplotlib's image.

    The gutters are thin lines, so that they take no pixel from the data.
    """
    num_rows, height, num_columns, width = grid.pixels.shape
    canvas = grid.pixels.reshape(num_rows * height, num_columns * width)
    image = ax.imshow(canvas, colour_map, clim=limits, interpolation="nearest")
    image.set_cmap(image.get_cmap().with_extremes(bad=_UNKNOWN_COLOUR))

    x_edges = np.arange(num_columns + 1) * width - 0.5
    y_edges = np.arange(num_rows + 1) * height - 0.5
    num_in_last_row = grid.num_images - (num_rows - 1) * num_columns
    if num_in_last_row < num_columns:
        # Spare places must not look like unknown cells.
        spare = x_edges[[num_in_last_row, -1]]
        background = ax.figure.get_facecolor()
        ax.fill_between(spare, y_edges[-2], y_edges[-1], color=background, linewidth=0)

    # No gutter runs around the spare places.
    bottoms = np.where(np.arange(num_columns + 1) <= num_in_last_row, y_edges[-1], y_edges[-2])
    rights = np.where(np.arange(num_rows + 1) < num_rows, x_edges[-1], x_edges[num_in_last_row])
    linewidth = min(1.0, _TOTAL_GUTTER_WIDTH / max(num_rows, num_columns))
    ax.vlines(x_edges, y_edges[0], bottoms, _GUTTER_COLOUR, linewidth=linewidth, clip_on=False)
    ax.hlines(y_edges, x_edges[0], rights, _GUTTER_COLOUR, linewidth=linewidth, clip_on=False)
    ax.set(xlim=(x_edges[0], x_edges[-1]), ylim=(y_edges[-1], y_edges[0]))
    ax.set_axis_off()
    return image


class NamedColumn(NamedTuple):
    """One column of a visible layer, as a picture names it.

    Attributes:
        name: The column's name, or else its number.
        labels: A label for each code, or none if the column is real or has no schema.
        width: The number of its features.
    """

    name: str
    labels: tuple[str, ...]
    width: int


def draw_heat_map(
    ax: "Axes", weights: np.ndarray, columns: Sequence[NamedColumn], limit: float
) -> "AxesImage":
    """Draws weights shaped `(units, features)` from `-limit` to `limit`, and returns the image."""
    image = ax.imshow(
        weights, "RdBu_r", clim=(-limit, limit), aspect="auto", interpolation="nearest"
    )
    widths = np.array([column.width for column in columns])
    ends = np.cumsum(widths)
    # Each feature has a tick if all have names, and there is room. Otherwise each column has one.
    names = [name for column in columns for name in _feature_names(column)]
    positions = np.arange(len(names), dtype=float)
    if len(names) != ends[-1] or len(names) > _MOST_TICKS:
        names = [column.name for column in columns]
        positions = ends - (widths + 1) / 2
    stride = math.ceil(len(names) / _MOST_TICKS)
    rotation = 90 if any(len(name) > 1 for name in names) else 0
    ax.set_xticks(positions[::stride], names[::stride], rotation=rotation, parse_math=False)
    if widths.max() > 1:
        ax.vlines(ends[:-1] - 0.5, -0.5, len(weights) - 0.5, color="black", linewidth=0.6)
    ax.set(xlabel="column", ylabel="hidden unit")
    return image


def _feature_names(column: NamedColumn) -> list[str]:
    """Returns a name for each category of a labelled column, or else the column's own name."""
    if column.width > 1 and column.labels:
        return [f"{column.name}: {label}" for label in column.labels]
    return [column.name]
