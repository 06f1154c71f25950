"""Sums across processes."""

import json
import sys
from functools import partial

import jax
from jax.experimental import multihost_utils

import jrbm
from benchmarks import harness, hosts
from benchmarks.harness import Timing, interleave, random_model


def _one_process():
    """Times in turn a sum by both processes, by the first alone, and an unconnected half in each.

    The halves show what these cores allow, since busy cores slow one another.
    """
    mesh = hosts.join(pin=True)
    params, half = random_model(784, 24), random_model(784, 23)
    wait_for_both = partial(multihost_utils.sync_global_devices, "round")

    def alone():
        return jrbm.log_partition(params) if jax.process_index() == 0 else None

    def halves():
        jrbm.log_partition(half).block_until_ready()
        wait_for_both()

    together = partial(jrbm.log_partition, params, mesh=mesh)
    # Both processes start each call at once, and the waits' own times are dropped.
    calls = wait_for_both, together, wait_for_both, alone, wait_for_both, halves
    print(json.dumps(interleave(*calls, rounds=31)[1::2]))


def processes():
    """784×24 by two processes, each pinned to a core, against one on one core: 1.8 times."""
    if sys.platform != "linux" or not hosts.host_name_is_loopback():
        yield {"skipped": "needs Linux, and a host name that resolves to loopback"}
        return
    timings = json.loads(hosts.launch(["-m", "benchmarks.devices"], 2)[0])
    two, one, halves = map(Timing._make, timings)
    yield {
        "one s": one.seconds,
        "two s": two.seconds,
        "ratio": one.over(two),
        "ratio of unconnected halves": one.over(halves),
    }


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("127.0.0.1:"):
        _one_process()
    else:
        harness.main(__doc__, processes)
