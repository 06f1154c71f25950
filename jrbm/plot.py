"""Pictures of models, training runs and estimates. These need the `plot` extra.

Each function draws on `ax`, or on a new figure if there is none, and returns the axes.
"""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING

import jax
import numpy as np

from jrbm import _base
from jrbm._anneal import Estimate
from jrbm._base import ArrayLike, as_array, checks, import_extra
from jrbm._exact import log_marginal
from jrbm._model import RBM, check_params
from jrbm._train import FitResult, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["distribution", "estimate", "filters", "history", "samples", "softplus"]

_MOST_UNITS = 8
_MOST_LABELS = 32


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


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


def filters(
    params: RBM,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each hidden unit's weights as an image: red is positive, and blue negative.

    Args:
        params: The model.
        shape: The height and width of one image. The default is a square.
        columns: The images in each row of the grid.
        ax: The axes to draw on.
    """
    weights = np.asarray(check_params(params).weights)
    limit = float(np.abs(weights).max()) or 1.0
    return _show(_mosaic(weights.T, shape, columns), ax, "RdBu_r", -limit, limit)


def samples(
    v: ArrayLike,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """States or means shaped `(..., V)` as images, with 1 in black and NaN in blue.

    The options are those of `filters`.
    """
    states = np.atleast_1d(as_array(v, "v"))
    if states.size == 0:
        raise ValueError("v is empty. Pass at least one state.")
    return _show(_mosaic(states.reshape(-1, states.shape[-1]), shape, columns), ax, "Greys", 0, 1)


def distribution(params: RBM, *, ax: "Axes | None" = None) -> "Axes":
    """The exact probability of every visible state, for up to 8 visible units."""
    width = len(check_params(params).visible_bias)
    if width > _MOST_UNITS:
        raise ValueError(
            f"The 2^{width} states of {width} visible units are too many to draw; the limit is "
            f"{_MOST_UNITS} units. Use jrbm.plot.samples on draws from jrbm.sample."
        )
    states = list(itertools.product([0, 1], repeat=width))
    ax, every = _axes(ax), max(1, len(states) // _MOST_LABELS)
    ax.bar(range(len(states)), np.exp(log_marginal(params, states)))
    labels = ["".join(map(str, state)) for state in states[::every]]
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
    names = tuple(field.name for field in dataclasses.fields(record))[1:]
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
