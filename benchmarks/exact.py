"""The speed and memory of the exact log Z."""

import time
from functools import partial

import jax
import jax.numpy as jnp

import jrbm
from benchmarks import baseline, harness, solvable
from benchmarks.harness import compiled_megabytes, interleave, random_model

# The multiply-adds that each state and unit need at the least, which set the limit on speed.
VALUE_WORK = 2
GRADIENT_WORK = 8
CURVATURE_WORK = 24
REFERENCE_MODELS = ("mnist_784x20", "mnist_784x20_stiff")


def _load(name):
    return jrbm.load(harness.reference(f"{name}.safetensors"))


def _least_seconds(params, work):
    """Returns the time of that work for each state and unit, at a large matrix product's rate."""
    num_terms = max(params.weights.shape) * 2 ** min(params.weights.shape)
    return work * num_terms / harness.product_rate()


def _compare(name, params, ours, plain, *, target, work, rounds):
    """Returns a row that times `ours`, with `jit` and without, against `jit(plain)`."""
    calls = [partial(function, params) for function in (jax.jit(ours), jax.jit(plain), ours)]
    jax.clear_caches()
    jitted, plain_jax, untraced = interleave(*calls, rounds=rounds, check=True, repeats=(3, 1, 3))
    return {
        "model": name,
        "ms": 1e3 * jitted.seconds,
        "ratio": plain_jax.over(jitted),
        "target": target,
        "untraced ratio": plain_jax.over(untraced),
        "share of limit": _least_seconds(params, work) / jitted.seconds,
        "compile s": jitted.compile_seconds,
        "MB": compiled_megabytes(ours, params),
    }


def value():
    """jit(log_partition) against the baseline, and against the rate of a large matrix product."""
    ours = jrbm.log_partition
    plain = baseline.log_partition
    for name in REFERENCE_MODELS:
        yield _compare(name, _load(name), ours, plain, target=60, work=VALUE_WORK, rounds=5)
    for visible, hidden in [(101, 21), (20, 20), (19, 2003)]:
        name = f"random {visible}×{hidden}"
        params = random_model(visible, hidden)
        yield _compare(name, params, ours, plain, target=20, work=VALUE_WORK, rounds=3)


def cold():
    """mnist_784x20_stiff with all its parameters scaled, alone and as one of a batch of four."""
    stiff = _load("mnist_784x20_stiff")
    targets = {3: 25, 5: 12, 10: 4, 30: 4}
    scaled = {scale: jax.tree.map(partial(jnp.multiply, scale), stiff) for scale in targets}
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), stiff, stiff, stiff, scaled[30])
    ours = jax.jit(jrbm.log_partition)
    plain, batched, *alone = interleave(
        partial(jax.jit(baseline.log_partition), stiff),
        partial(jax.jit(jax.vmap(jrbm.log_partition)), batch),
        *(partial(ours, params) for params in scaled.values()),
    )
    for scale, timing in zip(scaled, alone, strict=True):
        yield {
            "scale": scale,
            "ratio": plain.over(timing),
            "target": targets[scale],
            "share of limit": _least_seconds(stiff, VALUE_WORK) / timing.seconds,
        }
    yield {"scale": "1, 1, 1, 30", "ratio": 4 * plain.over(batched)}


def gradient():
    """Value and gradient against the checkpointed baseline."""
    ours = jax.value_and_grad(jrbm.log_partition)
    plain = jax.value_and_grad(partial(baseline.log_partition, checkpoint=True))
    for name in REFERENCE_MODELS:
        yield _compare(name, _load(name), ours, plain, target=40, work=GRADIENT_WORK, rounds=3)


def curvature():
    """A Hessian-vector product, against the checkpointed baseline's."""
    change = random_model(784, 20, 0.01)

    def hessian_times_change(log_z, params):
        _, product = jax.jvp(jax.grad(log_z), (params,), (change,))
        return product

    ours = partial(hessian_times_change, jrbm.log_partition)
    plain = partial(hessian_times_change, partial(baseline.log_partition, checkpoint=True))
    name = "mnist_784x20_stiff"
    yield _compare(name, _load(name), ours, plain, target=15, work=CURVATURE_WORK, rounds=2)


def growth():
    """How the cost grows with each layer."""
    shapes = [(784, n) for n in (16, 18, 20, 22, 24)] + [(n, 20) for n in (49, 196, 3136)]
    calls = [partial(jax.jit(jrbm.log_partition), random_model(*shape)) for shape in shapes]
    for (visible, hidden), timing in zip(shapes, interleave(*calls), strict=True):
        yield {
            "shape": f"{visible}×{hidden}",
            "ms": 1e3 * timing.seconds,
            "states/s": 2**hidden / timing.seconds,
            "ps per state and unit": 1e12 * timing.seconds / (visible << hidden),
        }


def large():
    """2^32 states: two 16×16 models side by side. The peak should stay under 1,000 MB."""
    parts = [random_model(16, 16, 1.0, seed) for seed in (1, 2)]
    with jax.enable_x64():
        wide = [jax.tree.map(lambda x: x.astype("float64"), part) for part in parts]
        truth = sum(float(baseline.log_partition(part)) for part in wide)
    started = time.perf_counter()
    log_z = float(jrbm.log_partition(solvable.join(parts)))
    yield {
        "seconds": time.perf_counter() - started,
        "error": abs(log_z - truth),
        "allowed": 2e-6 * (1 + abs(truth)),
        "peak MB": harness.peak_megabytes(),
    }


if __name__ == "__main__":
    harness.main(__doc__, large, value, cold, gradient, curvature, growth)
