"""Sums across processes, and on an accelerator."""

import json
import statistics
import sys
from functools import partial

import jax
from jax.experimental import multihost_utils

import jrbm
from benchmarks import baseline, harness, hosts
from benchmarks.harness import interleave, random_model


def _one_process():
    """Alternates a sum by both processes with one by the first alone, while the second waits."""
    mesh = hosts.join(pin=True)
    params = random_model(784, 24)
    calls = partial(jrbm.log_partition, params, mesh=mesh), partial(jrbm.log_partition, params)
    rounds = []
    for _ in range(8):
        multihost_utils.sync_global_devices("round")
        together = harness.seconds(calls[0])
        rounds.append((together, harness.seconds(calls[1]) if jax.process_index() == 0 else 0))
    print(json.dumps(rounds[1:]))


def processes():
    """784×24 by two processes, each pinned to a core, against one on one core: 1.8 times."""
    if sys.platform != "linux" or not hosts.host_name_is_loopback():
        yield {"skipped": "needs Linux, and a host name that resolves to loopback"}
        return
    rounds = json.loads(hosts.launch(["-m", "benchmarks.devices"], 2)[0])
    two, one = map(statistics.median, zip(*rounds, strict=True))
    yield {"one s": one, "two s": two, "ratio": statistics.median(b / a for a, b in rounds)}


def accelerator():
    """784×28 against the baseline on the same card: 5 times. A CPU takes 784×22."""
    units = 22 if jax.default_backend() == "cpu" else 28
    params = random_model(784, units)
    calls = (partial(jax.jit(f), params) for f in (jrbm.log_partition, baseline.log_partition))
    ours, theirs = interleave(*calls, rounds=3)
    rate = 2**units / ours.seconds
    yield {
        "units": units,
        "ratio": theirs.over(ours),
        "states/s": rate,
        "units in a minute, projected": int(60 * rate).bit_length() - 1,
    }


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("127.0.0.1:"):
        _one_process()
    else:
        harness.main(__doc__, processes, accelerator)
