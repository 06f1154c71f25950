"""Training at 784×500 on MNIST, beside a careful PCD loop in plain JAX and beside scikit-learn."""

import statistics
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.neural_network import BernoulliRBM

import jrbm
from benchmarks import baseline, harness
from benchmarks.harness import reference

INIT_KEY, FIT_KEY, SCORE_KEY = jax.random.split(jax.random.key(0), 3)
NUM_HIDDEN = 500
NUM_STEPS = 30_000
BATCH_SIZE = 100
# Each trainer hands over its model after every so many steps.
STEPS_PER_SNAPSHOT = 1000
LEVELS = (-90, -87)


class Snapshot(NamedTuple):
    """A trainer's model at some step, and the seconds that it took to get there."""

    step: int
    seconds: float
    params: jrbm.RBM


def mnist():
    """Returns the training rows and the test rows."""
    return np.load(reference("mnist_train.npz"))["x"], np.load(reference("mnist_test.npy"))


def held_out_log_p(params, num_sweeps=1_000_000):
    """Returns the estimated mean log p of the test rows, as a `Measured`."""
    train, test = mnist()
    options = {"data": train, "num_sweeps": num_sweeps}
    return jrbm.estimate_log_marginal(SCORE_KEY, params, test, **options).mean()


# The trainers.


def by_jrbm(train, num_steps=NUM_STEPS, every=STEPS_PER_SNAPSHOT, **options):
    """Returns the snapshots that `fit` hands its callback at the defaults, and its result."""
    started = time.perf_counter()
    snapshots = []

    def keep(result):
        scored_steps = result.history.validation_steps
        is_scored = scored_steps is not None and int(result.step) in scored_steps.tolist()
        if is_scored or int(result.step) % every == 0:
            seconds = time.perf_counter() - started
            snapshots.append(Snapshot(int(result.step), seconds, result.params))

    start = jrbm.init(INIT_KEY, train.shape[1], NUM_HIDDEN, data=train)
    result = jrbm.fit(FIT_KEY, start, train, num_steps=num_steps, callback=keep, **options)
    return snapshots, result


def _dot(a, b):
    return jnp.matmul(a, b, precision="highest")


@jax.jit
def _pcd_steps(data, visible_means, carry, first_step, stop):
    """Centred PCD with one sweep, by Adam at 0.003 on a squared cosine, in five matrix products."""
    adam = optax.scale_by_adam()

    def step(index, carry):
        params, state, chains, hidden_means = carry
        batch_key, sweep_key = jax.random.split(jax.random.fold_in(FIT_KEY, index))
        batch = data[jax.random.randint(batch_key, (BATCH_SIZE,), 0, len(data))]
        chains = baseline.gibbs(sweep_key, params, chains, 1)
        v = jnp.concatenate([batch.astype(chains.dtype), chains])
        h = jax.nn.sigmoid(params.hidden_bias[None] + _dot(v, params.weights))
        hidden_means += 0.01 * (h[:BATCH_SIZE].mean(0) - hidden_means)

        signs = np.repeat([-1, 1], BATCH_SIZE).astype(np.float32)[:, None] / BATCH_SIZE
        of_weights = _dot((v - visible_means[None]).T, signs * (h - hidden_means[None]))
        gradient = jrbm.RBM(of_weights, (signs * v).sum(0), (signs * h).sum(0))
        change, state = adam.update(gradient, state)
        change = change.replace(
            visible_bias=change.visible_bias - (change.weights * hidden_means[None]).sum(1),
            hidden_bias=change.hidden_bias - (change.weights * visible_means[:, None]).sum(0),
        )
        rate = 0.003 * ((1 + jnp.cos(jnp.pi * index / NUM_STEPS)) / 2) ** 2
        params = jax.tree.map(lambda old, move: old - rate * move, params, change)
        return params, state, chains, hidden_means

    return jax.lax.fori_loop(first_step, stop, step, carry)


def _pcd_start(train):
    """Returns the loop as a function of its carry and its range of steps, and its first carry."""
    params = jrbm.init(INIT_KEY, train.shape[1], NUM_HIDDEN, data=train)
    chains = jnp.asarray(train[:BATCH_SIZE], "float32")
    carry = params, optax.scale_by_adam().init(params), chains, jnp.full(NUM_HIDDEN, 0.5, "float32")
    return partial(_pcd_steps, jnp.asarray(train), jax.nn.sigmoid(params.visible_bias)), carry


def by_plain_pcd(train):
    """Returns the snapshots of the loop in plain JAX."""
    started = time.perf_counter()
    advance, carry = _pcd_start(train)
    snapshots = []
    for step in range(STEPS_PER_SNAPSHOT, NUM_STEPS + 1, STEPS_PER_SNAPSHOT):
        carry = jax.block_until_ready(advance(carry, step - STEPS_PER_SNAPSHOT, step))
        snapshots.append(Snapshot(step, time.perf_counter() - started, carry[0]))
    return snapshots


def _sklearn_steps(estimator, train, random, num_steps):
    for _ in range(num_steps):
        estimator.partial_fit(np.float32(train[random.integers(len(train), size=BATCH_SIZE)]))


def _sklearn_start():
    return BernoulliRBM(NUM_HIDDEN, learning_rate=0.05, batch_size=BATCH_SIZE, random_state=0)


def by_sklearn(train, num_steps=12_000):
    """Returns the snapshots of `BernoulliRBM`, over 20 epochs."""
    started = time.perf_counter()
    estimator = _sklearn_start()
    random = np.random.default_rng(0)
    snapshots = []
    for step in range(STEPS_PER_SNAPSHOT, num_steps + 1, STEPS_PER_SNAPSHOT):
        _sklearn_steps(estimator, train, random, STEPS_PER_SNAPSHOT)
        params = jax.tree.map(np.array, jrbm.from_sklearn(estimator))
        snapshots.append(Snapshot(step, time.perf_counter() - started, params))
    return snapshots


# The sections.


def speed(rounds=5, steps_per_round=150):
    """A step, in steps of plain PCD: at most 1.3. The trainers take turns, from step 600 on."""
    train, _ = mnist()
    advance, carry = _pcd_start(train)
    carry = advance(carry, 0, 1)
    estimator = _sklearn_start()
    random = np.random.default_rng(0)
    others = {
        "plain PCD": lambda: advance(carry, 0, steps_per_round),
        "scikit-learn": lambda: _sklearn_steps(estimator, train, random, steps_per_round),
    }
    seconds = {name: [] for name in ["jrbm", *others]}
    resumed_at = None

    def take_turns(result):
        nonlocal resumed_at
        if resumed_at is not None:
            seconds["jrbm"].append(time.perf_counter() - resumed_at)
            for name, call in others.items():
                seconds[name].append(harness.seconds(call))
            # The threads of scikit-learn's BLAS spin for a while after its last product.
            time.sleep(0.2)
        if result.step >= 600:
            resumed_at = time.perf_counter()
        return len(seconds["jrbm"]) == rounds

    start = jrbm.init(INIT_KEY, train.shape[1], NUM_HIDDEN, data=train)
    options = {"callback": take_turns, "callback_every": steps_per_round}
    jrbm.fit(FIT_KEY, start, train, num_steps=NUM_STEPS, **options)
    for name, times in seconds.items():
        yield {
            "trainer": name,
            "ms": 1000 * statistics.median(times) / steps_per_round,
            "in plain steps": statistics.median(np.divide(times, seconds["plain PCD"])),
        }


def gibbs():
    """Sweeps of `mnist_784x500_cd25`, as times the speed of plain JAX."""
    params = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    _, test = mnist()
    plain_gibbs = jax.jit(baseline.gibbs, static_argnums=3)
    for num_chains, num_steps in [(100, 300), (1024, 30)]:
        chains = jnp.asarray(test[:num_chains], "float32")
        ours, plain = harness.interleave(
            partial(jrbm.gibbs, FIT_KEY, params, chains, num_steps=num_steps),
            partial(plain_gibbs, FIT_KEY, params, chains, num_steps),
        )
        microseconds = 1e6 * ours.seconds / num_chains / num_steps
        yield {"chains": num_chains, "µs a sweep": microseconds, "ratio": plain.over(ours)}


@jax.jit
def _products_in_limbs(forward, backward, v):
    """The products of 100 sweeps, with weights whose limbs lie side by side. It draws nothing."""
    total_dtype = "int32" if v.dtype == "int8" else "float32"
    num_limbs = forward.shape[1] // NUM_HIDDEN

    def threshold(states, limbs, level):
        inputs = jnp.matmul(states, limbs, precision="highest", preferred_element_type=total_dtype)
        return (sum(jnp.split(inputs, num_limbs, axis=1)) > level).astype(states.dtype)

    def sweep(index, v):
        return threshold(threshold(v, forward, index), backward, index)

    return jax.lax.fori_loop(0, 100, sweep, v)


def limbs():
    """A sweep's two products with 100 chains, as times their speed in float32."""
    random = np.random.default_rng(0)
    weights = random.integers(-9, 10, (784, NUM_HIDDEN))
    v = random.random((100, 784)) < 0.2

    def products(dtype, num_limbs):
        arrays = np.tile(weights, num_limbs), np.tile(weights.T, num_limbs), v
        return partial(_products_in_limbs, *(jnp.asarray(array, dtype) for array in arrays))

    for dtype, num_limbs in [("int8", 3), ("int8", 2), ("bfloat16", 3), ("bfloat16", 1)]:
        split, whole = harness.interleave(products(dtype, num_limbs), products("float32", 1))
        yield {"dtype": dtype, "limbs": num_limbs, "ratio": whole.over(split)}


def _share_of_estimates(snapshots):
    """Returns the share of a run that is not steps. Most snapshots have only steps before them."""
    steps, seconds, _ = zip(*snapshots, strict=True)
    seconds_per_step = np.median(np.diff(seconds) / np.diff(steps))
    return 1 - seconds_per_step * steps[-1] / seconds[-1]


def curve():
    """The reported log p, within 2 of a million sweeps' and 0.5 at the end. Step 6,000: -100."""
    train, test = mnist()
    snapshots, result = by_jrbm(train, validation=test)
    history = result.history
    yield {"share of the time": _share_of_estimates(snapshots)}
    models = {snapshot.step: snapshot.params for snapshot in snapshots}
    if 6000 not in history.validation_steps:
        yield {"step": 6000, "a million sweeps": str(held_out_log_p(models[6000]))}
    for index, step in enumerate(history.validation_steps.tolist()):
        reported = jrbm.Measured(
            history.validation[index],
            history.validation_stderr[index],
            history.validation_reliable[index],
        )
        yield {
            "step": step,
            "a million sweeps": str(held_out_log_p(models[step])),
            "reported": str(reported),
        }


def first_to_reach(snapshots, level):
    """Returns the first snapshot with a reliable score of that level, or None if the last has none.

    Estimates are dear, so it bisects, as if the scores only rose.
    """

    def has_reached(snapshot):
        log_p = held_out_log_p(snapshot.params, num_sweeps=200_000)
        return log_p.reliable and log_p.value >= level

    if not has_reached(snapshots[-1]):
        return None
    low, high = -1, len(snapshots) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if has_reached(snapshots[middle]) else (middle, high)
    return snapshots[high]


def race():
    """The last test log p, at least -85.6 for jrbm, and the seconds to reach -90 and -87."""
    train, _ = mnist()
    trainers = {
        "jrbm": lambda: by_jrbm(train)[0],
        "plain PCD": lambda: by_plain_pcd(train),
        "scikit-learn": lambda: by_sklearn(train),
    }
    for name, trainer in trainers.items():
        snapshots = trainer()
        last = snapshots[-1]
        row = {"trainer": name, "seconds": last.seconds, "log p": str(held_out_log_p(last.params))}
        for level in LEVELS:
            first = first_to_reach(snapshots, level)
            row[str(level)] = first and f"step {first.step}, {first.seconds:.0f} s"
        yield row


def long_run():
    """100,000 steps: toward the -84.55 of a deep belief net with two layers."""
    train, _ = mnist()
    (last,), _ = by_jrbm(train, num_steps=100_000, every=100_000)
    yield {"log p": str(held_out_log_p(last.params)), "seconds": last.seconds}


if __name__ == "__main__":
    harness.main(__doc__, speed, gibbs, limbs, curve, race, long_run)
