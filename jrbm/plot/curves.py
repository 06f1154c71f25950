"""The curve of a training run's validation scores."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jrbm.train.results import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The band reaches so many standard errors to either side.
_BAND_STDERRS = 2


def draw_validation(ax: "Axes", history: History, label: str, color: Any) -> None:
    """Draws the scores dashed. Estimates get a band, and the unreliable ones a cross.

    With a `color` of None, it takes the next of the axes' own.
    """
    # A history from `vmap` has a row for each model. One from an early pickle has only scores.
    steps = _rows(history.step if history.validation_steps is None else history.validation_steps)
    scores = _rows(history.validation)
    is_estimated = history.validation_metric == "estimated_log_likelihood"
    lines = ax.plot(steps.T, scores.T, "--", marker="." if is_estimated else "", color=color)
    lines[0].set_label(label)
    if not is_estimated:
        return

    margins = _BAND_STDERRS * _rows(history.validation_stderr)
    for line, x, y, margin in zip(lines, steps, scores, margins, strict=True):
        ax.fill_between(x, y - margin, y + margin, color=line.get_color(), alpha=0.25, linewidth=0)
    is_doubtful = ~_rows(history.validation_reliable) & ~np.isnan(scores)
    if is_doubtful.any():
        _, labels = ax.get_legend_handles_labels()
        name = None if "unreliable" in labels else "unreliable"
        ax.plot(steps[is_doubtful], scores[is_doubtful], "kx", label=name)


def _rows(values: Any) -> np.ndarray:
    return np.atleast_2d(np.asarray(values))
