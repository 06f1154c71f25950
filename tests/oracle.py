"""Answers for binary models by brute force, in NumPy float64, and the assertions that tests share.

Nothing here calls the library's arithmetic. joint.py has the answers for other layers.
"""

import numpy as np
from scipy.special import expit, logsumexp
from scipy.stats import chi2

import jrbm

# The model of the docstrings, with its log Z and the log p of each of `states(2)`.
M = jrbm.RBM(*(np.float32(x) for x in ([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])))
M_LOG_Z = 3.654115025603
M_LOG_P = [-2.35409862, -0.67292647, -2.01981389, -1.33892426]


def random_model(num_visible, num_hidden, scale=1.0, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = [(num_visible, num_hidden), num_visible, num_hidden]
    return jrbm.RBM(*((scale * rng.normal(size=shape)).astype(dtype) for shape in shapes))


def arrays(params):
    fields = params.weights, params.visible_bias, params.hidden_bias
    return [np.asarray(field, np.float64) for field in fields]


def states(count):
    """Every state of so many binary units, in the order of the numbers that they spell."""
    places = np.arange(count)[::-1]
    return ((np.arange(2**count)[:, None] >> places) & 1).astype(float)


def _linear(rows, bias):
    return np.where(rows == 1, bias, 0).sum(-1)


def softplus(x):
    # It takes half the time of `logaddexp` or `log1p`, and is off by at most 2e-16.
    return np.maximum(x, 0) + np.log(1 + np.exp(-abs(x)))


def log_sum_and_shares(x):
    """`logsumexp` and `softmax` of each row. SciPy's take far longer over a small array."""
    largest = x.max(1, keepdims=True)
    weights = np.exp(x - largest)
    total = weights.sum(1, keepdims=True)
    return (largest + np.log(total))[:, 0], weights / total


def joint_table(params):
    """-E(v, h), with a row for each v and a column for each h."""
    w, b, c = arrays(params)
    v = states(len(b))
    h = states(len(c))
    return v @ w @ h.T + _linear(v, b)[:, None] + _linear(h, c)


def log_z(params):
    return logsumexp(joint_table(params))


def log_p(params):
    """log p(v) for each of `states(V)`."""
    table = joint_table(params)
    return logsumexp(table, axis=1) - logsumexp(table)


def moments(params):
    """The means of v·hᵀ, v and h: the order of a model's fields."""
    v, h = map(states, params.weights.shape)
    p = np.exp(joint_table(params) - log_z(params))
    return v.T @ p @ h, p.sum(1) @ v, p.sum(0) @ h


def summed(params):
    """log Z and the moments, for a visible layer too wide for the joint table."""
    w, b, c = arrays(params)
    h = states(len(c))
    inputs = b + h @ w.T
    log_weights = _linear(h, c) + softplus(inputs).sum(1)
    total = logsumexp(log_weights)
    p = np.exp(log_weights - total)
    means = expit(inputs)
    return total, (means.T @ (p[:, None] * h), p @ means, p @ h)


def given(params, row, observed):
    """log p of a row's observed units, and the mean of every unit given them."""
    v = states(len(row))
    matching = (v[:, observed] == row[observed]).all(1)
    logs = log_p(params)[matching]
    return logsumexp(logs), np.exp(logs - logsumexp(logs)) @ v[matching]


def tolerance(params, value):
    """The promised error of log Z."""
    if params.weights.dtype == np.float64:
        return 1e-11 * (1 + abs(value))
    return 2e-6 * (1 + abs(value)) + 1e-7 * sum(
        abs(x[np.isfinite(x)]).sum() for x in arrays(params)
    )


def frequencies(samples):
    samples = np.asarray(samples).astype(int)
    numbers = samples @ (2 ** np.arange(samples.shape[1]))[::-1]
    return np.bincount(numbers, minlength=2 ** samples.shape[1]) / len(samples)


def chi_square_p(samples, probabilities):
    """The p-value of samples under probabilities for `states`, with the rare states pooled."""
    seen = len(samples) * frequencies(samples)
    expected = len(samples) * probabilities
    rare = expected < 10
    if rare.any():
        seen = np.append(seen[~rare], seen[rare].sum())
        expected = np.append(expected[~rare], expected[rare].sum())
    return chi2.sf(((seen - expected) ** 2 / np.maximum(expected, 1)).sum(), len(seen) - 1)


def assert_close(actual, expected, atol=1e-5, rtol=0):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=rtol, equal_nan=False)


def assert_fields_close(params, expected, atol=1e-5):
    for actual, wanted in zip(arrays(params), expected, strict=True):
        assert_close(actual, wanted, atol)
