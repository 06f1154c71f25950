"""The honesty and the speed of samples, means and rows with holes, past enumeration."""

from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import families, harness, solvable
from benchmarks.harness import interleave, reference

KEY = jax.random.key(0)
UPPER_HALF = np.arange(784) < 392


def _mnist(name):
    return jrbm.load(reference(f"mnist_{name}.safetensors"))


def _training_images():
    return np.load(reference("mnist_train.npz"))["x"]


def _joined(*parts):
    """Returns independent models side by side, and their exact means."""
    return solvable.join(parts), np.concatenate([jrbm.moments(part).visible for part in parts])


def _models_with_means():
    """Yields a name, a model and the exact means of its features."""
    rng = np.random.default_rng(0)
    small = {
        "mnist_784x20": _mnist("784x20"),
        "categorical": harness.protein_model(),
        "Gaussian": harness.gaussian_model(20),
        "real hidden units": families.dense_memory(rng).model,
        "dReLU hidden units": families.trained_rectified(rng).model,
    }
    for name, model in small.items():
        yield name, model, jrbm.moments(model).visible
    yield "join of codes", *_joined(*(families.sparse_code(rng, 24, 6).model for _ in range(4)))
    yield "join of trained", *_joined(*(families.trained_binary(rng).model for _ in range(3)))


def _coverage(measured, truth):
    """Returns how many entries are reliable, and how many of those are within 3 error bars."""
    is_reliable = np.broadcast_to(measured.reliable, np.shape(truth))
    is_covered = abs(measured.value - truth) <= 3 * measured.stderr
    return np.array([is_reliable.size, is_reliable.sum(), (is_reliable & is_covered).sum()])


def _as_row(counts):
    total, reliable, covered = counts.tolist()
    return {"means": total, "reliable": reliable, "within 3": covered / max(reliable, 1)}


def means():
    """Each feature's mean, at the defaults: 98 in 100 within 3 standard errors."""
    total = 0
    for name, model, truth in _models_with_means():
        populations = [jrbm.anneal(key, model) for key in jax.random.split(KEY, 2)]
        counts = sum(_coverage(x.mean(model.layer.features), truth) for x in populations)
        total += counts
        yield {"model": name} | _as_row(counts)
    yield {"model": "all"} | _as_row(total)


def lit_pixels():
    """mnist_784x20_stiff at the defaults: an error bar under 2 that covers the truth."""
    model = _mnist("784x20_stiff")
    truth = float(jrbm.moments(model).visible.sum())
    for data in (_training_images(), None):
        for key in jax.random.split(KEY, 2):
            lit = jrbm.anneal(key, model, data=data).mean(lambda v: v.sum())
            yield {"data": data is not None, "lit pixels": str(lit), "truth": truth}


def annealed_rows():
    """Upper halves at 784×20, annealed though they could be summed, and with the exact log Z."""
    digits = np.load(reference("mnist_test.npy"))[:40]
    for name in ("784x20", "784x20_stiff"):
        model = _mnist(name)
        log_z = jrbm.log_partition(model)
        truth = jrbm.log_marginal(model, digits, observed=UPPER_HALF, log_z=log_z)
        log_p = jrbm.estimate_log_marginal(
            KEY, model, digits, observed=UPPER_HALF, log_z=log_z, max_units=0
        )
        mean = log_p.mean()
        off_by = {"mean is off by": float(mean.value - truth.mean()), "±": float(mean.stderr)}
        yield {"model": name} | _as_row(_coverage(log_p, truth)) | off_by


def speed():
    """At 784×500, in estimates of log Z: 1,000 samples in 2, and 100 upper halves in 3."""
    model = _mnist("784x500_cd25")
    data = _training_images()
    digits = np.load(reference("mnist_test.npy"))[:100]
    results = {}

    def keep(name, call):
        return lambda: results.setdefault(name, call())

    halves = partial(jrbm.estimate_log_marginal, KEY, model, digits, observed=UPPER_HALF, data=data)
    log_z, samples, rows = interleave(
        partial(jrbm.estimate_log_partition, KEY, model, data=data),
        keep("samples", partial(jrbm.anneal, KEY, model, data=data)),
        keep("rows", halves),
        rounds=1,
    )
    for name, timing in [("samples", samples), ("rows", rows)]:
        ratios = {"first call": timing.first / log_z.first, "later": timing.over(log_z)}
        reliable = float(np.mean(results[name].reliable))
        yield {"work": name, "seconds": timing.seconds, "reliable": reliable} | ratios
    stderr = np.asarray(results["rows"].stderr)
    errors = {
        "median ±": np.median(stderr),
        "most ±": stderr.max(),
        "under 0.3": (stderr < 0.3).mean(),
    }
    yield {"work": "rows"} | {name: float(figure) for name, figure in errors.items()}


def growth():
    """Ten times the samples or the rows at 48×40: time, and the memory that XLA sets aside."""
    model = harness.random_model(48, 40, 0.3)
    rows = np.random.default_rng(0).integers(2, size=(2500, 48))

    def draw(count, key):
        return jrbm.anneal(key, model, count).states

    def score(count, key):
        options = {"observed": np.arange(48) < 24, "log_z": 0.0, "num_sweeps": 100_000}
        return jrbm.estimate_log_marginal(key, model, rows[:count], **options).value

    for name, function, count in [("samples", draw, 1000), ("rows", score, 250)]:
        sizes = (10 * count, count)
        many, few = interleave(*(partial(function, size, KEY) for size in sizes), rounds=1)
        more, less = (harness.compiled_megabytes(partial(function, size), KEY) for size in sizes)
        yield {"work": f"{count} {name}", "time": many.over(few), "memory": more / less, "MB": more}


if __name__ == "__main__":
    harness.main(__doc__, means, lit_pixels, annealed_rows, speed, growth)
