"""The command line: it reads a model and any data, and prints log Z and the mean log p."""

import argparse
import contextlib
import itertools
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jrbm
from jrbm.exact.solver import count_terms
from jrbm.files import load_rbm
from jrbm.runtime.writing import write_atomically
from jrbm.tables import encoding, notices, scoring
from jrbm.tables.csv import CsvOptions, FileRows, read_csv
from jrbm.tables.estimated_scores import estimate_score
from jrbm.tables.npy import read_npy, seems_encoded

# The figures to print, by their names in the JSON output.
Report = dict[str, Any]
_MOST_ROWS_LISTED = 10


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    options = _make_parser().parse_intermixed_args(arguments)
    try:
        _check_options(options)
        report = _run_example() if options.model is None else _run(options)
    except (OSError, RuntimeError, ValueError) as error:
        print("jrbm:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(_as_json(report) if options.json else _as_text(report))
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jrbm",
        description="Prints a model's log Z and the mean log p(v) of some data. "
        "With no arguments, runs a built-in example.",
    )
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a .safetensors file")
    add("data", nargs="?", type=Path, help="a .npy, CSV or TSV file; an empty cell is missing")
    add("--estimate", action="store_true", help="anneal what is too large to sum exactly")
    add("--sweeps", type=int, default=1_000_000, metavar="N", help="the estimate's Gibbs sweeps")
    add("--seed", type=int, default=0, metavar="N", help="the estimate's random seed")
    add("--max-units", type=int, default=32, metavar="N", help="enumerate up to 2^N states")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row is a header, where that is in doubt",
    )
    add(
        "--encoded",
        action=argparse.BooleanOptionalAction,
        help="whether a .npy file holds states from Schema.encode, where that is in doubt",
    )
    add(
        "--empty-rows",
        choices=["skip", "keep"],
        default="skip",
        help="whether a row of empty cells is skipped (the default), or scored with nothing known",
    )
    add(
        "--handle-unknown",
        choices=encoding.UNKNOWN_CHOICES,
        default="rare",
        help="what a label that the model never saw gets: a low score (the default), the score of "
        "an empty cell, or an error",
    )
    add("--output", type=Path, metavar="FILE", help="write each row's log p to this CSV file")
    add("--json", action="store_true", help="print the summary as JSON")
    return parser


def _check_options(options: argparse.Namespace) -> None:
    """Refuses flags that cannot work, before any long sum."""
    if options.estimate and options.model is None:
        raise ValueError("--estimate needs a model file.")
    if options.encoded and options.data is not None and not _is_array(options.data):
        raise ValueError("--encoded describes a .npy file. A text file holds labels and own units.")
    output = options.output
    if output is None:
        return
    if options.data is None:
        raise ValueError("--output writes the log p of each row, so it needs a data file.")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"Cannot write {output}. Name a file in a folder that exists.")
    if output.exists() and (output.samefile(options.model) or output.samefile(options.data)):
        raise ValueError(f"--output would replace the input {output}. Choose another name.")


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _run_example() -> Report:
    params = jrbm.init(jax.random.key(0), 12, 8, scale=1.0)
    log_z = jrbm.log_partition(params)
    states = np.array(list(itertools.product([0, 1], repeat=12)))
    log_p = np.asarray(jrbm.log_marginal(params, states, log_z=log_z), float)
    total = np.exp(log_p).sum()
    if not abs(total - 1) < 1e-4:
        raise ValueError(f"The example's probabilities sum to {total}. Please report this bug.")
    return {"log_z": float(log_z), "mean_log_p": log_p.mean(), "total_probability": total}


def _run(options: argparse.Namespace) -> Report:
    params = _with_useful_connections(load_rbm(options.model), options.max_units)
    if options.encoded:
        params = params.replace(schema=None)
    if options.data is None and options.estimate:
        return _describe(_estimate_log_z(params, None, options))
    if options.data is None:
        return {"log_z": _sum_log_z(params, options.max_units)}

    rows = _read_data(params, options)
    notes = [*rows.notes, *_notes_on_odd_numbers(params, rows)]
    if options.estimate:
        estimate = _estimate_log_z(params, rows.readings, options)
        scores = _estimate_scores(params, rows.readings, estimate, options)
        log_p = np.asarray(scores.value)
        notes += _notes_on_unreliable_rows(scores, rows)
        report = _describe(estimate) | {
            "mean_log_p_stderr": float(scores.mean().stderr),
            "unreliable_rows": int((~np.asarray(scores.reliable, bool)).sum()),
        }
    else:
        log_z = _sum_log_z(params, options.max_units)
        log_p = _score(params, rows.readings, scoring.precise_or_none(log_z), options.max_units)
        report = {"log_z": log_z}

    if options.output is not None:
        lines = [f"{number},{value!s}\n" for number, value in zip(rows.numbers, log_p, strict=True)]
        write_atomically(options.output, "".join(["row,log_p\n", *lines]).encode())
    for note in notes:
        print(f"jrbm: {options.data}: {note}", file=sys.stderr)
    return report | {
        "mean_log_p": float(log_p.mean(dtype=float)),
        "rows": len(log_p),
        "missing_cells": int(np.isnan(rows.readings).sum()),
    }


def _notes_on_odd_numbers(params: jrbm.RBM, rows: FileRows) -> list[str]:
    if params.schema is None:
        return []
    is_odd = encoding.find_odd_numbers(params.schema.columns, rows.readings)
    if not is_odd.any():
        return []
    names = params.schema.names
    if params.schema.library == "numpy":  # The command counts columns from 1, as it does rows.
        names = tuple(range(1, len(names) + 1))
    where = notices.describe_cells(is_odd, names, rows.numbers.item, rows.readings.item)
    return [f"numbers that their columns cannot hold, which get a low score: {where}"]


def _with_useful_connections(params: jrbm.RBM, max_units: int) -> jrbm.RBM:
    """Gives a model that is mostly zeros its connections, if it has none and they shorten sums."""
    is_nonzero = np.asarray(params.weights) != 0
    if params.connections is not None or is_nonzero.mean() >= 0.5:
        return params
    connected = params.replace(connections=is_nonzero)
    is_quicker = count_terms(connected, max_units) < count_terms(params, max_units)
    return connected if is_quicker else params


def _read_data(params: jrbm.RBM, options: argparse.Namespace) -> FileRows:
    path = options.data
    try:
        if _is_array(path):
            rows = read_npy(path, params)
        else:
            csv_options = CsvOptions(options.header, options.empty_rows, options.handle_unknown)
            rows = read_csv(path, params, csv_options)
        if not len(rows.readings):
            raise ValueError("it is empty: there are no rows of data.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    may_be_encoded = _is_array(path) and options.encoded is None
    schema = params.schema
    if (
        may_be_encoded
        and schema is not None
        and seems_encoded(params, schema.columns, rows.readings)
    ):
        raise ValueError(
            f"{path} seems to hold states from Schema.encode, but a .npy file is read in the "
            "table's own units. Pass --encoded, or --no-encoded if it is in those."
        )
    return rows


def _sum_log_z(params: jrbm.RBM, max_units: int) -> float:
    if count_terms(params, max_units) == math.inf:
        raise ValueError(
            f"A {params.layer.num_columns}×{params.hidden_layer.num_columns} model is too large to "
            f"sum exactly with --max-units {max_units}. Pass --estimate, or raise that limit (each "
            "unit doubles the time)."
        )
    # A schema is no part of the sum.
    return float(jrbm.log_partition(params.replace(schema=None), max_units=max_units))


def _estimate_log_z(
    params: jrbm.RBM, readings: np.ndarray | None, options: argparse.Namespace
) -> jrbm.Estimate:
    """Estimates log Z, with the help of any rows."""
    states = readings
    if readings is not None and params.schema is not None:
        states = encoding.encode(params.schema.columns, readings)
    # These states are encoded for certain, so no schema need judge them.
    bare = params.replace(schema=None)
    key = jax.random.key(options.seed)
    return jrbm.estimate_log_partition(key, bare, data=states, num_sweeps=options.sweeps)


def _describe(estimate: jrbm.Estimate) -> Report:
    return {
        "log_z": float(estimate.log_z),
        "stderr": float(estimate.stderr),
        "reliable": bool(estimate.reliable),
        "verdict": str(estimate),
    }


def _estimate_scores(
    params: jrbm.RBM, readings: np.ndarray, estimate: jrbm.Estimate, options: argparse.Namespace
) -> jrbm.Measured:
    """As `_score`, with error bars. A row's verdict is about its own holes alone."""
    key = jax.random.fold_in(jax.random.key(options.seed), 1)
    settings: dict[str, Any] = {
        "log_z": jrbm.Measured(estimate.log_z, estimate.stderr, np.True_),
        "num_sweeps": options.sweeps,
        "max_units": options.max_units,
    }
    if params.schema is not None:
        return estimate_score(key, params.schema.columns, params, readings, **settings)
    observed = encoding.observed_mask(readings)
    return jrbm.estimate_log_marginal(key, params, readings, observed=observed, **settings)


def _notes_on_unreliable_rows(scores: jrbm.Measured, rows: FileRows) -> list[str]:
    numbers = rows.numbers[~np.asarray(scores.reliable, bool)].tolist()
    if not numbers:
        return []
    first = ", ".join(map(str, numbers[:_MOST_ROWS_LISTED]))
    return [
        f"UNRELIABLE scores for {len(numbers)} of the rows with holes, beginning with {first}. "
        "Raise --sweeps."
    ]


def _score(
    params: jrbm.RBM, readings: np.ndarray, log_z: float | None, max_units: int
) -> np.ndarray:
    """Returns the log p of each row, in the table's own units if the model has a schema."""
    if params.schema is not None:
        columns = params.schema.columns
        return scoring.score(columns, params, readings, log_z=log_z, max_units=max_units)
    observed = encoding.observed_mask(readings)
    return np.asarray(
        jrbm.log_marginal(params, readings, observed=observed, log_z=log_z, max_units=max_units)
    )


def _as_json(report: Report) -> str:
    if report.get("mean_log_p") == -math.inf:  # JSON has no such number.
        report = report | {"mean_log_p": "-Infinity"}
    return json.dumps(report)


def _as_text(report: Report) -> str:
    lines = [report.get("verdict", f"log Z = {report['log_z']:.4f}")]
    if "mean_log_p" in report:
        stderr = report.get("mean_log_p_stderr")
        error_bar = "" if stderr is None else f" ± {stderr:.4f}"
        lines.append(f"mean log p(v) = {report['mean_log_p']:.4f}{error_bar}")
    if "rows" in report:
        lines.append(f"rows = {report['rows']}, missing cells = {report['missing_cells']}")
    if "total_probability" in report:
        total = report["total_probability"]
        lines.append(f"sum of p(v) = {total:.4f}, over all states of an example")
    return "\n".join(lines)


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache for this process, in the user's own folder if it has none."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(caches, "jrbm")
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)  # It holds code that will be run.
        if not os.access(folder, os.W_OK | os.X_OK):
            return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # These releases log a false error about the CPU's features for each program that they load.
    if jax.__version_info__ < (0, 11) and "JAX_LOGGING_LEVEL" not in os.environ:
        jax.config.update("jax_logging_level", "CRITICAL")


if __name__ == "__main__":
    _keep_compiled_programs()
    sys.exit(main())
