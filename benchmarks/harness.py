"""Timing, memory and reporting, shared by the benchmarks."""

import argparse
import functools
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jrbm


class Timing(NamedTuple):
    first: float  # the first call, with its compilation
    rounds: list[float]

    @property
    def seconds(self):
        return statistics.median(self.rounds)

    @property
    def compile_seconds(self):
        return max(self.first - self.seconds, 0)

    def over(self, other):
        """The median, over rounds, of this time divided by the other's in the same round."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def seconds(call):
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def interleave(*calls, rounds=5, check=False, repeats=None):
    """Times the calls in turn, so that a machine whose speed drifts is fair to each.

    With `check`, the first two must agree. A short call may take the median of some `repeats`.
    """
    results = []
    firsts = [seconds(lambda call=call: results.append(call()) or results[-1]) for call in calls]
    if check:
        for mine, wanted in zip(*map(jax.tree.leaves, results[:2]), strict=True):
            np.testing.assert_allclose(mine, wanted, rtol=1e-3, atol=1e-3)
    counted = list(zip(calls, repeats or [1] * len(calls), strict=True))
    times = [
        [statistics.median(seconds(call) for _ in range(count)) for call, count in counted]
        for _ in range(rounds)
    ]
    return [Timing(first, [row[i] for row in times]) for i, first in enumerate(firsts)]


@functools.cache
def product_rate():
    """Multiply-adds a second in XLA's large matrix product, at full precision."""
    side = 4096 if jax.default_backend() == "cpu" else 8192
    product = jax.jit(lambda matrix: jax.numpy.matmul(matrix, matrix, precision="highest"))
    (timing,) = interleave(functools.partial(product, jax.numpy.ones((side, side))), rounds=3)
    return side**3 / timing.seconds


def compilations(function, *arguments):
    """The seconds of each that a call makes."""
    times = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            times.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.block_until_ready(function(*arguments))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return times


def compiled_megabytes(function, *args):
    """The memory that XLA sets aside for one call."""
    sizes = jax.jit(function).lower(*args).compile().memory_analysis()
    total = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return total / 1e6


def peak_megabytes():
    """The peak so far: of the device's memory if it reports one, and otherwise of the process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    return resident_megabytes(resource.getrusage(resource.RUSAGE_SELF))


def resident_megabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def reference(name):
    if "JRBM_REFERENCE_DIR" not in os.environ:
        sys.exit(
            f"Set JRBM_REFERENCE_DIR to the folder that holds {name}: see docs/contributing.md."
        )
    return Path(os.environ["JRBM_REFERENCE_DIR"]) / name


def released_tree():
    if "JRBM_RELEASED_DIR" not in os.environ:
        sys.exit("Set JRBM_RELEASED_DIR to a checkout of the release to compare with.")
    return os.environ["JRBM_RELEASED_DIR"]


def random_model(visible, num_hidden, scale=0.3, seed=0):
    """`visible` is a layer, or a number of binary units."""
    rng = np.random.default_rng(seed)
    layer, count = (None, visible) if isinstance(visible, int) else (visible, visible.num_features)
    fields = [scale * rng.normal(size=s) for s in [(count, num_hidden), count, num_hidden]]
    return jax.tree.map(lambda x: jax.numpy.asarray(x, "float32"), jrbm.RBM(*fields, layer))


def gaussian_model(num_hidden):
    file = np.load(reference("gaussian_64x40.npz"))
    fields = file["weights"][:, :num_hidden], file["visible_bias"], file["hidden_bias"][:num_hidden]
    return jax.device_put(jrbm.RBM(*fields, jrbm.Gaussian(64)))


def protein_model():
    fields = np.load(reference("categorical_27x20x20.npz"))
    return jax.device_put(jrbm.RBM(**fields, visible=jrbm.Categorical(27, 20)))


def _cell(value):
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _print_table(title, rows):
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns] + [[_cell(row.get(column, "")) for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}\n")
    for line in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)


def main(description, *sections):
    """Runs the chosen sections, which yield rows, and reports them as Markdown and JSON."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    device = jax.devices()[0]
    report = {
        "device": f"{device.platform} ({device.device_kind}), {os.cpu_count()} host cores",
        "jax": jax.__version__,
    }
    print(f"{report['device']}, JAX {report['jax']}")
    for name in options.only:
        report[name] = list(by_name[name]())
        _print_table(by_name[name].__doc__, report[name])
        if options.json:
            options.json.write_text(json.dumps(report, indent=2, default=float) + "\n")
    return report
