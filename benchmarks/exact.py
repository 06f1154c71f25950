"""The speed and memory of the exact log Z."""

from functools import partial

import jax

import jrbm
from benchmarks import baseline, harness, solvable
from benchmarks.harness import compiled_megabytes, interleave, random_model


def _reference_models():
    for name in ("mnist_784x20", "mnist_784x20_stiff"):
        yield name, jrbm.load(harness.reference(f"{name}.safetensors"))


def _compare(name, params, ours, theirs, target, work=2, rounds=5):
    """`work` is the operations for each state and unit, which set the limit."""
    calls = [partial(f, params) for f in (jax.jit(ours), jax.jit(theirs), ours)]
    jax.clear_caches()
    jitted, plain_jax, untraced = interleave(*calls, rounds=rounds, check=True, repeats=(3, 1, 3))
    limit = (
        work * max(params.weights.shape) * 2 ** min(params.weights.shape) / harness.product_rate()
    )
    return {
        "model": name,
        "ms": 1e3 * jitted.seconds,
        "ratio": plain_jax.over(jitted),
        "target": target,
        "untraced ratio": plain_jax.over(untraced),
        "share of limit": limit / jitted.seconds,
        "compile s": jitted.compile_seconds,
        "MB": compiled_megabytes(ours, params),
    }


def value():
    """jit(log_partition) against the baseline, and against the rate of a large matrix product."""
    compare = partial(_compare, ours=jrbm.log_partition, theirs=baseline.log_partition)
    for name, params in _reference_models():
        yield compare(name, params, target=60)
    for shape in [(101, 21), (20, 20), (19, 2003)]:
        yield compare("random {}×{}".format(*shape), random_model(*shape), target=20, rounds=3)


def cold():
    """mnist_784x20_stiff with all its parameters scaled, alone and as one of a batch of four."""
    stiff, ours = dict(_reference_models())["mnist_784x20_stiff"], jax.jit(jrbm.log_partition)
    targets = {3: 25, 5: 12, 10: 4, 30: 4}
    models = [jax.tree.map(partial(jax.numpy.multiply, scale), stiff) for scale in targets]
    batch = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *[stiff] * 3, models[-1])
    plain, batched, *each = interleave(
        partial(jax.jit(baseline.log_partition), stiff),
        partial(jax.jit(jax.vmap(jrbm.log_partition)), batch),
        *(partial(ours, params) for params in models),
    )
    for (scale, target), timing in zip(targets.items(), each, strict=True):
        share = 2 * 784 * 2**20 / harness.product_rate() / timing.seconds
        yield {
            "scale": scale,
            "ratio": plain.over(timing),
            "target": target,
            "share of limit": share,
        }
    yield {"scale": "1, 1, 1, 30", "ratio": 4 * plain.over(batched)}


def gradient():
    """Value and gradient against the checkpointed baseline."""
    ours = jax.value_and_grad(jrbm.log_partition)
    theirs = jax.value_and_grad(partial(baseline.log_partition, checkpoint=True))
    for name, params in _reference_models():
        yield _compare(name, params, ours, theirs, target=40, work=8, rounds=3)


def curvature():
    """A Hessian-vector product, against the checkpointed baseline's."""
    stiff, change = dict(_reference_models())["mnist_784x20_stiff"], random_model(784, 20, 0.01)

    def product(log_z, params):
        return jax.jvp(jax.grad(log_z), (params,), (change,))[1]

    theirs = partial(product, partial(baseline.log_partition, checkpoint=True))
    ours = partial(product, jrbm.log_partition)
    yield _compare("mnist_784x20_stiff", stiff, ours, theirs, target=15, work=24, rounds=2)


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
    harness.main(__doc__, large, value, cold, gradient, curvature, growth)
