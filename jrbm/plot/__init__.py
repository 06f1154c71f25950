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

from jrbm.core import log_marginal
from jrbm.layers.base import Layer
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.model.checks import check_params
from jrbm.model.rbm import RBM
from jrbm.model.schemas import TableSchema
from jrbm.plot.curves import draw_validation
from jrbm.plot.images import NamedColumn, draw_grid, draw_heat_map, make_grid
from jrbm.plot.logos import draw_logos
from jrbm.runtime import maths
from jrbm.runtime.arrays import ArrayLike, as_array
from jrbm.runtime.checks import check_choice, import_extra
from jrbm.tables.schema import check_schema
from jrbm.train.results import FitResult, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["distribution", "estimate", "filters", "history", "samples", "softplus"]

# More bars than this could not be told apart, and more ticks would overlap.
_MOST_BARS = 256
_MOST_TICKS = 32
# The bins of a histogram of log weights.
_NUM_BINS = 30
# A history is drawn by the first of these that it has. A true likelihood says the most.
_DEFAULT_FIGURES = ("log_likelihood", "validation", "log_pseudolikelihood")

_Run = FitResult | History


def softplus(*, ax: "Axes | None" = None) -> "Axes":
    """Draws softplus beside ReLU, with its slope from `jax.grad` laid over the sigmoid."""
    ax = _axes(ax)
    inputs = np.linspace(-4, 4, 161)
    ax.plot(inputs, np.maximum(inputs, 0), "--", color="grey", label="ReLU")
    ax.plot(inputs, maths.softplus(inputs), label="softplus")
    ax.plot(inputs, 1 / (1 + np.exp(-inputs)), label="sigmoid")
    marked = inputs[::8]
    ax.plot(marked, jax.vmap(jax.grad(maths.softplus))(marked), "k.", label="jax.grad(softplus)")
    ax.set_xlabel("input of a hidden unit")
    ax.legend()
    return ax


def filters(
    params: RBM,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    units: Sequence[int] | None = None,
    alphabet: Sequence[str] | None = None,
    schema: TableSchema | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws each hidden unit's weights: as an image, a sequence logo, or a row of a heat map.

    A model with a schema gives a heat map with its names and labels. Otherwise, categorical columns
    of one size give logos, with the categories that a unit favours above its line, and a square
    number of other columns gives images. Red is positive, and blue negative.

    Args:
        params: The model. Weights outside its connections are drawn as 0.
        shape: The height and width of one image, to draw images whatever the layer.
        columns: The images in each row of the grid.
        units: The numbers of the hidden units to draw. The default is all. In a categorical hidden
            layer, each category has a number.
        alphabet: A logo's letter for each code. The default is the codes themselves. With it, the
            model's own schema is not used.
        schema: The schema that names the columns. The default is the model's own.
        ax: The axes to draw on.
    """
    params = check_params(params)
    if schema is None and alphabet is None:
        schema = params.schema
    chosen = _check_units(units, num_hidden=params.weights.shape[1])
    weights = np.asarray(params.weights).T[chosen]
    largest = float(np.abs(weights).max())
    limit = 1.0 if largest == 0 else largest

    if shape is not None or (schema is None and _suits_images(params.layer)):
        grid = make_grid(weights, shape, columns)
        ax = _axes(ax)
        image = draw_grid(ax, grid, "RdBu_r", (-limit, limit))
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.025, 1)), label="weight")
        return ax

    if schema is None and _suits_logos(params.layer):
        num_columns = params.layer.num_columns
        weights = weights.reshape(len(chosen), num_columns, -1)
        alphabet = _check_alphabet(alphabet, num_categories=weights.shape[2])
        ax = _axes(ax, _logo_figure_size(num_columns, num_units=len(chosen)))
        draw_logos(ax, weights, alphabet)
        positions = -np.arange(len(chosen))
    else:
        named_columns = _named_columns(params.layer, schema)
        ax = _axes(ax)
        image = draw_heat_map(ax, weights, named_columns, limit)
        ax.figure.colorbar(image, ax=ax, label="weight")
        positions = np.arange(len(chosen))
    stride = math.ceil(len(chosen) / _MOST_TICKS)
    ax.set_yticks(positions[::stride], [str(unit) for unit in chosen[::stride]])
    return ax


def samples(
    v: ArrayLike,
    shape: tuple[int, int] | None = None,
    *,
    columns: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws states or means shaped `(..., V)` as images, with NaN in yellow.

    Shades run from white at 0 to black at 1, or further if the values do. The options are those of
    `filters`.
    """
    states = np.atleast_1d(np.asarray(as_array(v, "v")))
    if states.size == 0:
        raise ValueError("v is empty. Pass at least one state.")
    grid = make_grid(states.reshape(-1, states.shape[-1]), shape, columns)
    known = grid.pixels[np.isfinite(grid.pixels)]
    ax = _axes(ax)
    draw_grid(ax, grid, "Greys", (known.min(initial=0), known.max(initial=1)))
    return ax


def distribution(params: RBM, *, ax: "Axes | None" = None) -> "Axes":
    """Draws the exact probability of every visible state, for a discrete layer with up to 256.

    The states are written as codes, or in the labels of the model's schema if it has one.
    """
    checked = check_params(params)
    layer = checked.layer
    if layer.layout.num_bits > math.log2(_MOST_BARS):
        raise ValueError(
            f"The states of {layer} are too many to draw; the limit is {_MOST_BARS}. "
            "Use jrbm.plot.samples on draws from jrbm.sample."
        )
    sizes = layer.layout.sizes
    states = list(itertools.product(*(range(int(size)) for size in sizes)))
    probabilities = np.exp(log_marginal(checked, states))

    if checked.schema is None:
        # Codes of one digit can be run together.
        separator = " " if sizes.max() > 10 else ""
        names = [separator.join(str(code) for code in state) for state in states]
        title = "v"
    else:
        columns = _named_columns(layer, checked.schema)
        names = [_state_in_labels(state, columns) for state in states]
        title = ", ".join(column.name for column in columns)

    ax = _axes(ax)
    ax.bar(range(len(states)), probabilities)
    stride = max(1, len(states) // _MOST_TICKS)
    ax.set_xticks(
        range(0, len(states), stride),
        names[::stride],
        rotation=90 if any(len(name) > 3 for name in names) else 0,
        family="monospace",
        parse_math=False,
    )
    ax.set_xlabel(title, parse_math=False)
    ax.set_ylabel("p(v)")
    return ax


def history(
    run: _Run | Sequence[_Run] | Mapping[str, _Run],
    *,
    figure: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots one field of some runs' histories against their steps, and any validation score dashed.

    An estimated score has a band of two standard errors, and a cross wherever it is unreliable.

    Args:
        run: The result of `fit`, or its `.history`. Several are overlaid: pass a list, or a
            dictionary from their names.
        figure: The field to plot. The default is the first that all runs have of `log_likelihood`,
            `validation` and `log_pseudolikelihood`.
        ax: The axes to draw on.
    """
    histories = _histories_by_name(run)
    figures = _shared_figures(list(histories.values()))
    if figure is None:
        figure = next(name for name in _DEFAULT_FIGURES if name in figures)
    check_choice(figure, "figure", figures)

    ax = _axes(ax)
    for name, record in histories.items():
        if figure == "validation":
            draw_validation(ax, record, str(name) if len(histories) > 1 else figure, color=None)
            continue
        # A history from `vmap` has a row for each model, and matplotlib draws a line per column.
        steps = np.transpose(record.step)
        values = np.transpose(getattr(record, figure))
        line = ax.plot(steps, values, marker=".")[0]
        line.set_label(str(name))
        if record.validation is None or not figure.startswith("log_"):
            continue
        label = f"{name}, validation" if len(histories) > 1 else "validation"
        if record.validation_metric != figure:
            label += f" ({str(record.validation_metric).replace('_', ' ')})"
        draw_validation(ax, record, label, line.get_color())
    if figure == "validation":
        figure = f"held-out {record.validation_metric}"
    ax.set(xlabel="step", ylabel=figure.replace("_", " "))
    _, labels = ax.get_legend_handles_labels()
    if len(labels) > 1:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    return ax


def estimate(result: Estimate, *, ax: "Axes | None" = None) -> "Axes":
    """Draws histograms of the log weights of an estimate's forward and reverse chains.

    Forward chains anneal toward the model, and reverse ones away from it. In a good run both
    histograms are narrow, and they overlap around the estimate. Reverse weights to the right of all
    forward ones come from modes that annealing misses.
    """
    groups = {"forward chains": result.log_weights, "reverse chains": result.reverse_log_weights}
    all_log_weights = np.concatenate(list(groups.values())).astype(float)
    edges = np.histogram_bin_edges(all_log_weights, _NUM_BINS).tolist()
    ax = _axes(ax)
    for label, log_weights in groups.items():
        shares = np.full(len(log_weights), 1 / len(log_weights))
        ax.hist(log_weights, edges, weights=shares, alpha=0.6, label=label)
    ax.axvline(float(result.log_z), color="black", label="estimate")
    verdict = "reliable" if result.reliable else "UNRELIABLE"
    ax.set_title(f"log Z = {result.log_z:.2f} ± {result.stderr:.2g} ({verdict})")
    ax.set(xlabel="log weight", ylabel="share of chains")
    ax.legend()
    return ax


def _axes(ax: "Axes | None", inches: tuple[float, float] | None = None) -> "Axes":
    """Returns `ax`, or if that is None the axes of a new figure of that size."""
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        return pyplot.figure(figsize=inches, layout="constrained").subplots()
    return ax


def _logo_figure_size(num_columns: int, num_units: int) -> tuple[float, float]:
    """Returns a width and a height in inches: a margin, and room for each letter up to a limit."""
    width = min(1.5 + 0.3 * num_columns, 24)
    height = min(1 + 1.1 * num_units, 60)
    return width, height


def _check_units(units: Sequence[int] | None, num_hidden: int) -> list[int]:
    """Returns the numbers of the hidden units to draw."""
    chosen = list(range(num_hidden) if units is None else units)
    if not chosen or not set(chosen) <= set(range(num_hidden)):
        raise ValueError(f"units is {units}. List some of the units from 0 to {num_hidden - 1}.")
    return chosen


def _check_alphabet(alphabet: Sequence[str] | None, num_categories: int) -> Sequence[str]:
    """Returns a letter for each code."""
    if alphabet is None:
        return [str(code) for code in range(num_categories)]
    if len(alphabet) != num_categories:
        raise ValueError(
            f"alphabet has {len(alphabet)} letters. Pass one for each of {num_categories} codes."
        )
    return alphabet


def _suits_images(layer: Layer) -> bool:
    """Says whether a layer has a square number of columns of one kind, with one feature each."""
    is_square = math.isqrt(layer.num_columns) ** 2 == layer.num_columns
    return is_square and layer.num_features == layer.num_columns and len(layer.groups()) == 1


def _suits_logos(layer: Layer) -> bool:
    """Says whether all columns of a layer are categorical, and of one size."""
    widths = layer.layout.widths
    return bool(widths.min() == widths.max() > 1)


def _named_columns(layer: Layer, schema: TableSchema | None) -> list[NamedColumn]:
    """Names the columns of a layer by the schema, or else by their numbers."""
    widths = layer.layout.widths.tolist()
    if schema is None:
        return [NamedColumn(str(number), (), width) for number, width in enumerate(widths)]
    names = []
    labels = []
    for column in check_schema(schema, layer).columns:
        if column.spikes:
            # A spike is a value that a column of numbers often takes exactly. The layer then has
            # one more column, which says whether a cell holds one.
            spikes = [f"= {spike:g}" for spike in column.spikes]
            names.append(f"{column.name}: {spikes[0]}" if len(spikes) == 1 else str(column.name))
            labels.append(("other", *spikes))
        names.append(str(column.name))
        labels.append(tuple(map(str, column.labels)))
    return list(map(NamedColumn, names, labels, widths))


def _state_in_labels(state: Sequence[int], columns: Sequence[NamedColumn]) -> str:
    """Writes a state's codes as labels. A code that has no label stays a number."""
    words = [
        column.labels[code] if code < len(column.labels) else str(code)
        for code, column in zip(state, columns, strict=True)
    ]
    return ", ".join(words)


def _histories_by_name(run: _Run | Sequence[_Run] | Mapping[str, _Run]) -> dict[str, History]:
    """Returns the history of each run, under the name that the legend gives it."""
    if isinstance(run, Mapping):
        runs = dict(run)
    elif isinstance(run, Sequence):
        runs = {f"run {number}": item for number, item in enumerate(run)}
    else:
        runs = {"training": run}
    if not runs or not all(isinstance(item, FitResult | History) for item in runs.values()):
        raise ValueError("run must be a result of fit, or a list or dictionary of some.")
    return {name: _history_of(item) for name, item in runs.items()}


def _history_of(run: _Run) -> History:
    return run.history if isinstance(run, FitResult) else run


def _shared_figures(histories: Sequence[History]) -> tuple[str, ...]:
    """Returns the names of the fields, that every history has a curve of."""
    fields = dataclasses.fields(histories[0])
    names = [x.name for x in fields if x.name != "step" and not x.name.startswith("validation_")]
    return tuple(
        name for name in names if all(np.ndim(getattr(record, name, 0)) > 0 for record in histories)
    )
