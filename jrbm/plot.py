"""Pictures of models, training runs and estimates. These need the `plot` extra.

Each function draws on `ax`, or on a new figure if there is none, and returns the axes.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jrbm import _base
from jrbm._anneal import Estimate
from jrbm._base import ArrayLike, as_array, checks, import_extra
from jrbm._exact import log_marginal
from jrbm._io import draw_logos
from jrbm._model import RBM, check_params
from jrbm._train import FitResult, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["distribution", "estimate", "filters", "history", "samples", "softplus"]

_MOST_UNITS = 8
_MOST_LABELS = 32


def _axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]


def softplus(*, ax: "Axes | None" = None) -> "Axes":
    """Softplus beside ReLU, with its slope from `jax.grad` laid over the sigmoid."""
    ax, x = _axes(ax), np.linspace(-4, 4, 161)
    ax.plot(x, np.maximum(x, 0), "--", color="grey", label="ReLU")
    ax.plot(x, _base.softplus(x), label="softplus")
    ax.plot(x, 1 / (1 + np.exp(-x)), label="sigmoid")
    slopes = jax.vmap(jax.grad(_base.softplus))(x[::8])
    ax.plot(x[::8], slopes, "k.", label="jax.grad(softplus)")
    ax.set_xlabel("input of a hidden unit")
    ax.legend()
    return ax


def _mosaic(rows: np.ndarray, shape: tuple[int, int] | None, columns: int | None) -> np.ndarray:
    """Each row as an image, side by side, with NaN between them."""
    count, width = rows.shape
    side = math.isqrt(width)
    shape = (side, side) if shape is None else shape
    if np.shape(shape) != (2,) or min(shape) < 1 or math.prod(shape) != width:
        tall = max(n for n in range(1, side + 1) if width % n == 0)
        raise ValueError(
            f"An image shape of {shape} does not fit a layer of {width} units. "
            f"Pass shape=(height, width) with that product, as in shape=({tall}, {width // tall})."
        )
    columns = (
        math.ceil(math.sqrt(count)) if columns is None else checks.check_count(columns, "columns")
    )
    images = rows.astype(float).reshape(count, *shape)
    images = np.pad(images, ((0, -count % columns), (0, 1), (0, 1)), constant_values=np.nan)
    grid = images.reshape(-1, columns, *images.shape[1:]).transpose(0, 2, 1, 3)
    return grid.reshape(-1, columns * images.shape[2])[:-1, :-1]


def _show(mosaic: np.ndarray, ax: "Axes | None", colours: str, low: float, high: float) -> "Axes":
    ax = _axes(ax)
    image = ax.imshow(mosaic, cmap=colours, vmin=low, vmax=high, interpolation="nearest")
    image.set_cmap(image.get_cmap().with_extremes(bad="lightsteelblue"))
    ax.set_axis_off()
    return ax


def _logos(weights: np.ndarray, alphabet: Sequence[str] | None, ax: "Axes | None") -> "Axes":
    units, width, count = weights.shape
    alphabet = list(map(str, range(count))) if alphabet is None else alphabet
    if len(alphabet) != count:
        raise ValueError(
            f"alphabet has {len(alphabet)} letters. Pass one for each of {count} codes."
        )
    ax = _axes(ax, (min(1.5 + 0.3 * width, 24), min(1 + 1.1 * units, 60)))
    # A constant in a column's weights only shifts the hidden bias.
    tallest = draw_logos(ax, weights - weights.mean(2, keepdims=True), alphabet)
    ax.set(xlabel=f"column (the tallest stack is a weight of {tallest:.3g})", ylabel="hidden unit")
    ax.locator_params("x", integer=True)
    return ax


def _heat_map(weights: np.ndarray, widths: np.ndarray, limit: float, ax: "Axes | None") -> "Axes":
    ax = _axes(ax)
    image = ax.imshow(
        weights, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, label="weight")
    ends, every = np.cumsum(widths), math.ceil(len(widths) / _MOST_LABELS)
    ax.set_xticks((ends - (widths + 1) / 2)[::every], map(str, range(0, len(widths), every)))
    if widths.max() > 1:
        ax.vlines(ends[:-1] - 0.5, -0.5, len(weights) - 0.5, color="black", linewidth=0.6)
    ax.set(xlabel="column", ylabel="hidden unit")
    return ax


def filters(
    params: RBM,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    units: Sequence[int] | None = None,
    alphabet: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each hidden unit's weights: as an image, a sequence logo, or a row of a heat map.

    Categorical columns of one size give logos, with the categories that a unit favours above its
    line. A square number of other columns gives images. Red is positive, and blue negative.

    Args:
        params: The model.
        shape: The height and width of one image, to draw images whatever the layer.
        columns: The images in each row of the grid.
        units: The hidden units to draw. The default is all.
        alphabet: A logo's letter for each code. The default is the codes themselves.
        ax: The axes to draw on.
    """
    params = check_params(params)
    widths, (count, num_hidden) = params.layer.widths, params.weights.shape
    chosen = list(range(num_hidden) if units is None else units)
    if not chosen or not set(chosen) <= set(range(num_hidden)):
        raise ValueError(f"units is {units}. List some of the units from 0 to {num_hidden - 1}.")
    weights = np.asarray(params.weights).T[chosen]
    limit = float(np.abs(weights).max()) or 1.0
    is_image = (
        widths.max() == 1 and len(params.layer.groups()) == 1 and math.isqrt(count) ** 2 == count
    )
    if is_image or shape is not None:
        return _show(_mosaic(weights, shape, columns), ax, "RdBu_r", -limit, limit)
    rows, every = np.arange(len(chosen)), math.ceil(len(chosen) / _MOST_LABELS)
    if widths.min() == widths.max() > 1:
        ax, rows = _logos(weights.reshape(len(chosen), len(widths), -1), alphabet, ax), -rows
    else:
        ax = _heat_map(weights, widths, limit, ax)
    ax.set_yticks(rows[::every], map(str, chosen[::every]))
    return ax


def samples(
    v: ArrayLike,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """States or means shaped `(..., V)` as images, with NaN in blue.

    Shades run from white at 0 to black at 1, or further if the values do. The options are those of
    `filters`.
    """
    states = np.atleast_1d(as_array(v, "v"))
    if states.size == 0:
        raise ValueError("v is empty. Pass at least one state.")
    mosaic = _mosaic(states.reshape(-1, states.shape[-1]), shape, columns)
    known = mosaic[np.isfinite(mosaic)]
    return _show(mosaic, ax, "Greys", known.min(initial=0), known.max(initial=1))


def distribution(params: RBM, *, ax: "Axes | None" = None) -> "Axes":
    """The exact probability of every visible state, for a discrete layer with up to 256."""
    layer = check_params(params).layer
    if layer.num_bits > _MOST_UNITS:
        raise ValueError(
            f"The states of {layer} are too many to draw; the limit is {2**_MOST_UNITS}. "
            "Use jrbm.plot.samples on draws from jrbm.sample."
        )
    width, gap = layer.num_columns, " " * int(layer.sizes.max() > 10)
    states = list(itertools.product(*(range(int(size)) for size in layer.sizes)))
    ax, every = _axes(ax), max(1, len(states) // _MOST_LABELS)
    ax.bar(range(len(states)), np.exp(log_marginal(params, states)))
    labels = [gap.join(map(str, state)) for state in states[::every]]
    ax.set_xticks(
        range(0, len(states), every), labels, rotation=90 * (width > 3), family="monospace"
    )
    ax.set(xlabel="v", ylabel="p(v)")
    return ax


def history(
    run: FitResult | History, *, figure: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """One figure of a training run against its steps.

    Args:
        run: The result of `fit`, or its `.history`.
        figure: A field of the history. The default is `log_likelihood` if the run has it, and
            otherwise `log_pseudolikelihood`.
        ax: The axes to draw on.
    """
    record = run.history if isinstance(run, FitResult) else run
    fields = dataclasses.fields(record)[1:]
    names = tuple(field.name for field in fields if np.ndim(getattr(record, field.name)))
    figure = figure or ("log_likelihood" if "log_likelihood" in names else "log_pseudolikelihood")
    checks.check_choice(figure, "figure", names)
    ax = _axes(ax)
    ax.plot(np.transpose(record.step), np.transpose(getattr(record, figure)), marker=".")
    ax.set(xlabel="step", ylabel=figure.replace("_", " "))
    return ax


def estimate(result: Estimate, *, ax: "Axes | None" = None) -> "Axes":
    """The log weights of an estimate's forward and reverse chains.

    In a good run both are narrow, and they overlap around the estimate. Reverse weights to the
    right of all forward ones come from modes that annealing misses.
    """
    groups = {"forward chains": result.log_weights, "reverse chains": result.reverse_log_weights}
    ax = _axes(ax)
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())).astype(float), 30)
    for label, values in groups.items():
        ax.hist(
            values,
            list(edges),
            weights=np.full(len(values), 1 / len(values)),
            alpha=0.6,
            label=label,
        )
    ax.axvline(float(result.log_z), color="black", label="estimate")
    verdict = "reliable" if result.reliable else "UNRELIABLE"
    ax.set_title(f"log Z = {result.log_z:.2f} ± {result.stderr:.2f} ({verdict})")
    ax.set(xlabel="log weight", ylabel="share of chains")
    ax.legend()
    return ax
