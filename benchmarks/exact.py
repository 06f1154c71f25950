"""The speed and memory of the exact log Z."""

from functools import partial

import jax

import jrbm
from benchmarks import baseline, harness, solvable
from benchmarks.harness import compiled_megabytes, interleave, random_model


def _reference_models():
    for name in ("mnist_784x20", "mnist_784x20_stiff"):
        yield name, jrbm.load(harness.reference(f"{name}.safetensors"))


def _compare(name, params, ours, theirs, target):
    calls = [partial(f, params) for f in (jax.jit(ours), jax.jit(theirs), ours)]
    jax.clear_caches()
    jitted, plain_jax, untraced = interleave(*calls, rounds=7, check=True)
    return {
        "model": name,
        "ms": 1e3 * jitted.seconds,
        "baseline ms": 1e3 * plain_jax.seconds,
        "ratio": plain_jax.over(jitted),
        "target": target,
        "untraced ratio": plain_jax.over(untraced),
        "states/s": 2 ** min(params.weights.shape) / jitted.seconds,
        "first call s": jitted.first,
        "compile s": jitted.compile_seconds,
        "MB": compiled_megabytes(ours, params),
    }


def value():
    """jit(log_partition) against the baseline. The first call at 784×20 should take under 3 s."""
    compare = partial(_compare, ours=jrbm.log_partition, theirs=baseline.log_partition)
    for name, params in _reference_models():
        yield compare(name, params, target=25)
    for shape in [(787, 20), (101, 21), (20, 20), (19, 2003)]:
        yield compare("random {}×{}".format(*shape), random_model(*shape), target=20)
    for scale in (3, 30):
        yield compare(f"random 784×20, scale {scale}", random_model(784, 20, scale), target="none")


def gradient():
    """Value and gradient against the checkpointed baseline."""
    ours = jax.value_and_grad(jrbm.log_partition)
    theirs = jax.value_and_grad(partial(baseline.log_partition, checkpoint=True))
    for name, params in _reference_models():
        yield _compare(name, params, ours, theirs, target=15)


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
    found = []
    elapsed = harness.seconds(lambda: found.append(float(jrbm.log_partition(solvable.join(parts)))))
    yield {
        "seconds": elapsed,
        "error": abs(found[0] - truth),
        "allowed": 2e-6 * (1 + abs(truth)),
        "peak MB": harness.peak_megabytes(),
    }


if __name__ == "__main__":
    harness.main(__doc__, large, value, gradient, growth)
