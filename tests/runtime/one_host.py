"""What each process of test_hosts.py runs."""

import json
from functools import partial

import jax

import jrbm
from benchmarks import hosts
from tests import compiling, oracle


def main():
    compiling.set_effort("quick")
    mesh = hosts.join()
    params = oracle.random_model(67, 14, 0.5)
    log_partition = partial(jrbm.log_partition, mesh=mesh)
    small = oracle.random_model(12, 9)
    estimate = jrbm.estimate_log_partition(jax.random.key(0), small, num_sweeps=20_000, mesh=mesh)
    found = {
        "devices": mesh.size,
        "plain": float(log_partition(params)),
        "jit": float(jax.jit(log_partition)(params)),
        "gradient": jax.grad(log_partition)(params).weights.tolist(),
        "moments": jrbm.moments(params, mesh=mesh).visible_hidden.tolist(),
        "estimate": float(estimate.log_z),
    }
    params.weights[3, 4] += 1e-3 * jax.process_index()
    found["jit, different"] = float(jax.jit(log_partition)(params))
    for name, other in [
        ("values", params),
        ("shapes", oracle.random_model(5, 3 + jax.process_index())),
    ]:
        try:
            log_partition(other)
        except ValueError as error:
            found[name] = str(error)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
