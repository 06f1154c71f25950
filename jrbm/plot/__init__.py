"""Pictures of models, training runs and estimates. These need the `plot` extra.

Each function draws on `ax`, or on a new figure if there is none, and returns the axes.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jrbm.exact.marginal import log_marginal
from jrbm.layers.base import Layer
from jrbm.mcmc.diagnostics import Estimate
from jrbm.model.checks import check_params
from jrbm.model.rbm import RBM
from jrbm.plot import drawing as pictures
from jrbm.runtime import checks, maths
from jrbm.runtime.arrays import ArrayLike, as_array
from jrbm.runtime.checks import import_extra
from jrbm.tables.schema import Schema, check_schema
from jrbm.train.results import FitResult, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["distribution", "estimate", "filters", "history", "samples", "softplus"]

_MOST_UNITS = 8
_MOST_LABELS = 32
_Run = FitResult | History


def _axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]


def softplus(*, ax: "Axes | None" = None) -> "Axes":
    """Softplus beside ReLU, with its slope from `jax.grad` laid over the sigmoid."""
    ax, x = _axes(ax), np.linspace(-4, 4, 161)
    ax.plot(x, np.maximum(x, 0), "--", color="grey", label="ReLU")
    ax.plot(x, maths.softplus(x), label="softplus")
    ax.plot(x, 1 / (1 + np.exp(-x)), label="sigmoid")
    slopes = jax.vmap(jax.grad(maths.softplus))(x[::8])
    ax.plot(x[::8], slopes, "k.", label="jax.grad(softplus)")
    ax.set_xlabel("input of a hidden unit")
    ax.legend()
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
    tallest = pictures.draw_logos(ax, weights - weights.mean(2, keepdims=True), alphabet)
    ax.set(xlabel=f"column (the tallest stack is a weight of {tallest:.3g})", ylabel="hidden unit")
    ax.locator_params("x", integer=True)
    return ax


def _names(layer: Layer, schema: Schema | None) -> list[list[str]]:
    if schema is None:
        return [[str(column)] for column in range(layer.num_columns)]
    names = []
    for column in check_schema(schema, layer)._columns:
        flags = [f"= {spike:g}" for spike in column.spikes]
        names += [[str(column.name), *["other"] * (len(flags) > 1), *flags]] * bool(flags)
        names.append(
            [
                str(column.name),
                *map(
                    str, column.labels * (column.kind == "categorical" and len(column.labels) > 1)
                ),
            ]
        )
    return names


def filters(
    params: RBM,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    units: Sequence[int] | None = None,
    alphabet: Sequence[str] | None = None,
    schema: Schema | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each hidden unit's weights: as an image, a sequence logo, or a row of a heat map.

    Categorical columns of one size give logos, with the categories that a unit favours above its
    line. A square number of other columns gives images. Red is positive, and blue negative.

    Args:
        params: The model.
        shape: The height and width of one image, to draw images whatever the layer.
        columns: The images in each row of the grid.
        units: The hidden units to draw, or of a categorical layer the features. The default is all.
        alphabet: A logo's letter for each code. The default is the codes themselves.
        schema: Draws a heat map, with the schema's names and labels.
        ax: The axes to draw on.
    """
    params = check_params(params)
    widths, (count, num_hidden) = params.layer.layout.widths, params.weights.shape
    chosen = list(range(num_hidden) if units is None else units)
    if not chosen or not set(chosen) <= set(range(num_hidden)):
        raise ValueError(f"units is {units}. List some of the units from 0 to {num_hidden - 1}.")
    weights = np.asarray(params.weights).T[chosen]
    limit = float(np.abs(weights).max()) or 1.0
    is_image = (
        widths.max() == 1 and len(params.layer.groups()) == 1 and math.isqrt(count) ** 2 == count
    )
    rows, every = np.arange(len(chosen)), math.ceil(len(chosen) / _MOST_LABELS)
    if shape is not None or (is_image and schema is None):
        grid, ax = pictures.tile(weights, shape, columns), _axes(ax)
        image = pictures.draw_grid(ax, grid, len(chosen), "RdBu_r", (-limit, limit))
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.025, 1)), label="weight")
        return ax
    if widths.min() == widths.max() > 1 and schema is None:
        ax, rows = _logos(weights.reshape(len(chosen), len(widths), -1), alphabet, ax), -rows
    else:
        names, ax = _names(params.layer, schema), _axes(ax)
        image = pictures.draw_heat_map(ax, weights, widths, limit, names)
        ax.figure.colorbar(image, ax=ax, label="weight")
    ax.set_yticks(rows[::every], map(str, chosen[::every]))
    return ax


def samples(
    v: ArrayLike,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """States or means shaped `(..., V)` as images, with NaN in yellow.

    Shades run from white at 0 to black at 1, or further if the values do. The options are those of
    `filters`.
    """
    states = np.atleast_1d(as_array(v, "v"))
    if states.size == 0:
        raise ValueError("v is empty. Pass at least one state.")
    rows = states.reshape(-1, states.shape[-1])
    grid, ax = pictures.tile(np.asarray(rows), shape, columns), _axes(ax)
    known = grid[np.isfinite(grid)]
    pictures.draw_grid(ax, grid, len(rows), "Greys", (known.min(initial=0), known.max(initial=1)))
    return ax


def distribution(params: RBM, *, ax: "Axes | None" = None) -> "Axes":
    """The exact probability of every visible state, for a discrete layer with up to 256."""
    layer = check_params(params).layer
    if layer.layout.num_bits > _MOST_UNITS:
        raise ValueError(
            f"The states of {layer} are too many to draw; the limit is {2**_MOST_UNITS}. "
            "Use jrbm.plot.samples on draws from jrbm.sample."
        )
    width, gap = layer.num_columns, " " * int(layer.layout.sizes.max() > 10)
    states = list(itertools.product(*(range(int(size)) for size in layer.layout.sizes)))
    ax, every = _axes(ax), max(1, len(states) // _MOST_LABELS)
    ax.bar(range(len(states)), np.exp(log_marginal(params, states)))
    labels = [gap.join(map(str, state)) for state in states[::every]]
    ax.set_xticks(
        range(0, len(states), every), labels, rotation=90 * (width > 3), family="monospace"
    )
    ax.set(xlabel="v", ylabel="p(v)")
    return ax


def history(
    run: _Run | Sequence[_Run] | Mapping[str, _Run],
    *,
    figure: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One figure of some training runs against their steps, with any validation score dashed.

    Args:
        run: The result of `fit`, or its `.history`. Several are overlaid: pass a list, or a
            dictionary from their names.
        figure: A field of the history. The default is `log_likelihood` if all runs have it, and
            otherwise `log_pseudolikelihood`.
        ax: The axes to draw on.
    """
    if isinstance(run, Sequence):
        run = {f"run {number}": one for number, one in enumerate(run)}
    runs = run if isinstance(run, Mapping) else {"training": run}
    records = {name: x.history if isinstance(x, FitResult) else x for name, x in runs.items()}
    if not records or not all(isinstance(record, History) for record in records.values()):
        raise ValueError("run must be a result of fit, or a list or dictionary of some.")
    names = tuple(
        field.name
        for field in dataclasses.fields(next(iter(records.values())))[1:]
        if all(np.ndim(getattr(record, field.name, 0)) for record in records.values())
    )
    figure = figure or ("log_likelihood" if "log_likelihood" in names else "log_pseudolikelihood")
    checks.check_choice(figure, "figure", names)
    ax, ylabel = _axes(ax), figure.replace("_", " ")
    for name, record in records.items():
        steps = np.transpose(record.step)
        line, *_ = ax.plot(steps, np.transpose(getattr(record, figure)), marker=".")
        line.set_label(str(name))
        if record.validation is not None and figure.startswith("log_"):
            metric = str(record.validation_metric)
            label = f"{name}, " * (len(records) > 1) + "validation"
            label += f" ({metric.replace('_', ' ')})" * (metric != figure)
            scores = np.transpose(record.validation)
            ax.plot(steps, scores, "--", color=line.get_color())[0].set_label(label)
    ax.set(xlabel="step", ylabel=ylabel)
    if len(ax.get_legend_handles_labels()[1]) > 1:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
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
    ax.set_title(f"log Z = {result.log_z:.2f} ± {result.stderr:.2g} ({verdict})")
    ax.set(xlabel="log weight", ylabel="share of chains")
    ax.legend()
    return ax
