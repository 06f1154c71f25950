"""The command line: parses, calls the public API, prints."""

import argparse
import itertools
import sys
from collections.abc import Sequence

import jax
import numpy as np

import jrbm


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jrbm",
        description="Prints a model's log Z and the mean log p(v) of some data. "
        "With no arguments, runs a built-in example.",
    )
    parser.add_argument("model", nargs="?", help="a .safetensors file")
    parser.add_argument("data", nargs="?", help="a .npy file with one row for each state")
    parser.add_argument("--max-units", type=int, default=32, metavar="N")
    return parser


def _example() -> None:
    params = jrbm.init(jax.random.key(0), 12, 8, scale=1.0)
    log_z = jrbm.log_partition(params)
    states = np.array(list(itertools.product([0, 1], repeat=12)))
    log_p = np.asarray(jrbm.log_marginal(params, states, log_z=log_z), float)
    total = np.exp(log_p).sum()
    print("Example: a random 12×8 model, scored on all 4096 visible states")
    print(f"log Z = {log_z:.4f}\nmean log p(v) = {log_p.mean():.4f}\nsum of p(v) = {total:.4f}")
    if not abs(total - 1) < 1e-4:
        raise ValueError("The probabilities do not sum to one. Please report this as a bug.")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.model is None:
            _example()
        else:
            params, rows = jrbm.load(options.model), np.load(options.data)
            jrbm.free_energy(params, rows)
            log_z = jrbm.log_partition(params, max_units=options.max_units)
            log_p = np.asarray(jrbm.log_marginal(params, rows, log_z=log_z), float)
            print(f"log Z = {log_z:.4f}\nmean log p(v) = {log_p.mean():.4f}")
    except (OSError, ValueError, EOFError) as error:
        print(f"jrbm: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
