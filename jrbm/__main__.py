"""The command line: parses, calls the public API, prints."""

import argparse
import contextlib
import itertools
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jrbm
from jrbm.exact.solver import choose_graph
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.runtime.writing import write_atomically
from jrbm.tables import schema as schemas
from jrbm.tables.table import Table, read_table

# Past these, an array is more likely to be encoded than in its table's units.
_MOST_DISTANCE, _MOST_STRAYS = 1.2, 0.05


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jrbm",
        description="Prints a model's log Z and the mean log p(v) of some data. "
        "With no arguments, runs a built-in example.",
    )
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a .safetensors file")
    add(
        "data",
        nargs="?",
        type=Path,
        help="a .npy, CSV or TSV file; an empty cell is a missing unit",
    )
    add(
        "--estimate", action="store_true", help="estimate log Z, for a model too large to enumerate"
    )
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
    add("--empty-rows", choices=["skip", "keep"], help="what to do with a row of empty cells")
    add("--output", type=Path, metavar="FILE", help="write each row's log p to this CSV file")
    add("--json", action="store_true", help="print the summary as JSON")
    return parser


def _example() -> dict:
    params = jrbm.init(jax.random.key(0), 12, 8, scale=1.0)
    log_z = jrbm.log_partition(params)
    states = np.array(list(itertools.product([0, 1], repeat=12)))
    log_p = np.asarray(jrbm.log_marginal(params, states, log_z=log_z), float)
    total = np.exp(log_p).sum()
    if not abs(total - 1) < 1e-4:
        raise ValueError(
            f"The example's probabilities sum to {total}. Please report this as a bug."
        )
    return {"log_z": float(log_z), "mean_log_p": log_p.mean(), "total_probability": total}


def _check_output(options: argparse.Namespace) -> None:
    output = options.output
    if options.data is None:
        raise ValueError("--output writes the log p of each row, so it needs a data file.")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"Cannot write {output}. Name a file in a folder that exists.")
    if output.exists() and any(map(output.samefile, (options.model, options.data))):
        raise ValueError(f"--output would replace the input {output}. Choose another name.")


def _connections(params: jrbm.RBM, max_units: int) -> np.ndarray | None:
    """Those of a model that is mostly zeros, if it is quicker to sum along them."""
    mask = np.asarray(params.weights) != 0
    return (
        mask
        if mask.mean() < 0.5 and choose_graph(params.replace(connections=mask), max_units, None)
        else None
    )


def _check_sizes(params: jrbm.RBM, table: Table | None, options: argparse.Namespace) -> None:
    """Refuses what the library would, but at once and in the command line's terms."""
    layer, hidden, limit = params.layer, params.hidden_layer, options.max_units
    if hidden.layout.num_bits <= limit:
        return
    if not options.estimate and layer.layout.num_bits > limit:
        raise ValueError(
            f"A {layer.num_columns}×{hidden.num_columns} model is too large to sum exactly with "
            f"--max-units {limit}. Pass --estimate, or raise that limit (each unit doubles the "
            "time)."
        )
    if (
        table is not None
        and (bits := layer.layout.missing_bits(~np.isnan(table.rows))).max() > limit
    ):
        count = np.isnan(table.rows[bits.argmax()]).sum()
        raise ValueError(
            f"{options.data}: row {table.numbers[bits.argmax()]} has {count} missing "
            f"units, too many for --max-units {limit}. Fill in some, or raise that limit."
        )


def _check_units(params: jrbm.RBM, table: Table, states: np.ndarray, path: Path) -> None:
    """Refuses an array that suits the model far better as it stands than through the schema."""

    def distance(rows: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            features = to_features(layer, CastStates(np.where(np.isnan(rows), usual, rows)))
        return np.square(features[:, layer.layout.spread(layer.layout.real)]).sum() + 1

    layer = jax.tree.map(np.asarray, params.layer)
    if table.rows.shape != states.shape or layer.layout.is_discrete:
        return
    usual = to_states(layer, np.zeros(layer.num_features))
    are_states = (layer.is_valid(table.rows) | np.isnan(table.rows)).all()
    has_strays = np.isnan(states).mean() > np.isnan(table.rows).mean() + _MOST_STRAYS
    if are_states and (has_strays or distance(states) > _MOST_DISTANCE * distance(table.rows)):
        raise ValueError(
            f"{path} seems to hold states from Schema.encode, but a .npy file is read in the "
            "table's own units. Pass --encoded, or --no-encoded if it is in those."
        )


def _read(params: jrbm.RBM, options: argparse.Namespace) -> tuple[Table, Table, jrbm.Schema | None]:
    """The file's rows, the same as states, and the schema that leads from one to the other."""
    is_array = options.data.suffix.lower() == ".npy"
    if options.encoded and not is_array:
        raise ValueError("--encoded describes a .npy file. A text file holds labels and own units.")
    schema = None if options.encoded else jrbm.load_schema(options.model)
    table = read_table(
        options.data, params.layer, schema, header=options.header, empty_rows=options.empty_rows
    )
    if schema is None:
        return table, table, None
    states = schemas.encode(schema, table.rows).states
    if is_array and options.encoded is None:
        _check_units(params, table, states, options.data)
    return table, table._replace(rows=states), schema


def _run(options: argparse.Namespace) -> dict:
    params = jrbm.load(options.model)
    given, table, schema = (None, None, None) if options.data is None else _read(params, options)
    sums: dict = {"max_units": options.max_units}
    if params.connections is None:
        params = params.replace(connections=_connections(params, options.max_units))
    if params.connections is None:
        _check_sizes(params, table, options)

    report: dict
    if options.estimate:
        rows = None if table is None else table.rows
        estimate = jrbm.estimate_log_partition(
            jax.random.key(options.seed),
            params,
            data=rows,
            observed=None if rows is None else ~np.isnan(rows),
            num_sweeps=options.sweeps,
        )
        report = {"log_z": float(estimate.log_z), "stderr": float(estimate.stderr)}
        report |= {"reliable": bool(estimate.reliable), "verdict": str(estimate)}
    else:
        report = {"log_z": float(jrbm.log_partition(params, **sums))}
    if table is None or given is None:
        return report

    precise = options.estimate or abs(report["log_z"]) < schemas.LARGEST_PRECISE_LOG_Z
    sums["log_z"], holes = report["log_z"] if precise else None, np.isnan(given.rows)
    if schema is not None:
        log_p = schemas.score(schema, params, given.rows, **sums)
    else:
        log_p = np.asarray(
            jrbm.log_marginal(params, table.rows, observed=~holes if holes.any() else None, **sums)
        )
    if options.output is not None:
        lines = (
            f"{number},{value!s}\n" for number, value in zip(table.numbers, log_p, strict=True)
        )
        write_atomically(options.output, ("row,log_p\n" + "".join(lines)).encode())
    for note in table.notes:
        print(f"jrbm: {options.data}: {note}", file=sys.stderr)
    counts = {"rows": len(log_p), "missing_cells": int(holes.sum())}
    return report | {"mean_log_p": float(log_p.mean(dtype=float))} | counts


def _as_text(report: dict) -> str:
    lines = [report.get("verdict", f"log Z = {report['log_z']:.4f}")]
    if "mean_log_p" in report:
        lines.append(f"mean log p(v) = {report['mean_log_p']:.4f}")
    if "rows" in report:
        lines.append(f"rows = {report['rows']}, missing cells = {report['missing_cells']}")
    if "total_probability" in report:
        lines.append(
            f"sum of p(v) = {report['total_probability']:.4f}, over all states of an example"
        )
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(arguments)
    try:
        if options.output is not None:
            _check_output(options)
        if options.model is None and options.estimate:
            raise ValueError("--estimate needs a model file.")
        report = _example() if options.model is None else _run(options)
    except (OSError, ValueError) as error:
        print("jrbm:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json and report.get("mean_log_p") == -math.inf:
        report["mean_log_p"] = "-Infinity"  # JSON has no such number.
    print(json.dumps(report) if options.json else _as_text(report))
    return 0


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache for this process, in the user's own folder if it has none."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder:
        folder = os.path.join(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jrbm"
        )
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)  # It holds code that will be run.
        if not os.access(folder, os.W_OK | os.X_OK):
            return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


if __name__ == "__main__":
    _keep_compiled_programs()
    sys.exit(main())
