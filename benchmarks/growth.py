"""How memory, time and compiled programs grow with the job: `python -m benchmarks.growth`."""

import gc
import resource
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jrbm

KEY = jax.random.key(0)


def count_compilations(function, *arguments):
    events = []

    def listen(event, *_, **__):
        events.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jax.block_until_ready(function(*arguments))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return sum(events)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def mappings():
    gc.collect()
    return len(Path("/proc/self/maps").read_text().splitlines())


def seconds(function, count):
    start = time.perf_counter()
    jax.block_until_ready(function(count))
    return time.perf_counter() - start


def main():
    random = np.random.default_rng(0)
    params = jrbm.init(KEY, 784, 20, scale=0.1)
    rows = random.integers(2, size=(600_000, 784), dtype=np.uint8)
    before = peak_gigabytes()
    for function in (jrbm.free_energy, jrbm.log_marginal):
        function(params, rows).block_until_ready()
    print(f"scoring 600,000 rows: {peak_gigabytes() - before:.2f} GB beyond them (target 1)")

    observed = np.ones((100_000, 784), bool)
    np.put_along_axis(observed, random.integers(784, size=(100_000, 3)), False, 1)
    for name, function in {
        "impute": lambda n: jrbm.impute(params, rows[:n], observed[:n]),
        "log_marginal": lambda n: jrbm.log_marginal(params, rows[:n], observed=observed[:n]),
    }.items():
        times = np.array([[seconds(function, n) for n in (10_000, 100_000)] for _ in range(4)])
        ratio = np.median(times[1:, 1] / times[1:, 0])
        print(f"{name} with holes, ten times the rows: {ratio:.1f} times as long (target 12)")

    small = jrbm.init(KEY, 30, 5)
    counts = [
        count_compilations(jrbm.log_marginal, small, rows[:n, :30]) for n in range(1, 5000, 50)
    ]
    print(f"100 row counts: {np.count_nonzero(counts)} calls compile (target 10)")

    for call in range(1, 301):
        jrbm.fit(KEY, small, rows[:50, :30], num_steps=2, optimizer=optax.adam(0.01))
        if call in (10, 100, 300):
            print(f"after {call} fits, each with a new optimizer: {mappings()} mappings")


if __name__ == "__main__":
    main()
