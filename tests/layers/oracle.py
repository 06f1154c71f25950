"""Answers for any visible layer, in NumPy float64. Nothing here calls the library's arithmetic.

A column is "b" for binary, "g" for Gaussian, or a number of categories.
"""

import itertools

import numpy as np
from scipy.special import expit, logsumexp, softmax
from scipy.stats import norm

import jrbm
from tests.oracle import states


class Truth:
    def __init__(self, kinds, num_hidden, scale=1.0, seed=0, dtype=np.float32):
        rng, self.kinds, self.dtype = np.random.default_rng(seed), list(kinds), dtype
        self.widths = [1 if isinstance(kind, str) else kind for kind in kinds]
        self.real = [i for i, kind in enumerate(kinds) if kind == "g"]
        shapes = [(sum(self.widths), num_hidden), sum(self.widths), num_hidden]
        self.w, self.b, self.c = (self.stored(scale * rng.normal(size=shape)) for shape in shapes)
        self.loc, self.log_scale = self.stored(rng.normal(size=(2, len(kinds))) * [[2], [0.5]])

    def stored(self, values):
        return np.float64(values.astype(self.dtype))

    @property
    def params(self):
        parts = []
        for kind, run in itertools.groupby(range(len(self.kinds)), self.kinds.__getitem__):
            columns = list(run)
            if kind == "g":
                loc, log_scale = (self.dtype(x[columns]) for x in (self.loc, self.log_scale))
                parts.append(jrbm.Gaussian(len(columns), loc=loc, log_scale=log_scale))
            else:
                count = len(columns)
                parts.append(jrbm.Binary(count) if kind == "b" else jrbm.Categorical(count, kind))
        layer = parts[0] if len(parts) == 1 else jrbm.Mixed(*parts)
        return jrbm.RBM(*(x.astype(self.dtype) for x in (self.w, self.b, self.c)), layer)

    def inputs(self, h):
        """Each column's inputs, with a row for each h."""
        return np.split(self.b + h @ self.w.T, np.cumsum(self.widths)[:-1], axis=1)

    def term(self, column, x, value):
        """What a column's value adds to -E, for each h, and the value's features."""
        kind = self.kinds[column]
        if kind == "g":
            loc, scale = self.loc[column], np.exp(self.log_scale[column])
            return norm.logpdf(value, loc, scale) + (value - loc) / scale * x[:, 0], [value]
        if kind == "b":
            return (x[:, 0] if value else np.zeros(len(x))), [value]
        return x[:, int(value)], np.eye(kind)[int(value)]

    def summed_term(self, column, x):
        """The same for a column that is summed out, and its mean features, for each h."""
        kind = self.kinds[column]
        if kind == "g":
            return x[:, 0] ** 2 / 2, self.loc[column] + np.exp(self.log_scale[column]) * x
        if kind == "b":
            return np.logaddexp(0, x[:, 0]), expit(x)
        return logsumexp(x, axis=1), softmax(x, axis=1)

    def table(self, row):
        """For each h: the log weight of a row whose NaNs are summed out, and its mean features."""
        h = states(len(self.c))
        logs, means = np.where(h == 1, self.c, 0).sum(1), []
        for column, (x, value) in enumerate(zip(self.inputs(h), row, strict=True)):
            log, mean = (
                self.summed_term(column, x) if np.isnan(value) else self.term(column, x, value)
            )
            logs = logs + log
            means.append(np.broadcast_to(mean, x.shape))
        return logs, np.hstack(means)

    @property
    def unknown(self):
        return np.full(len(self.kinds), np.nan)

    def log_z(self):
        return logsumexp(self.table(self.unknown)[0])

    def log_p(self, rows):
        return np.array([logsumexp(self.table(row)[0]) for row in rows]) - self.log_z()

    def impute(self, rows):
        return np.array([softmax(logs) @ means for logs, means in map(self.table, rows)])

    def moments(self):
        """The means of features × h, the features and h, in the data's own units."""
        (logs, means), h = self.table(self.unknown), states(len(self.c))
        p = softmax(logs)
        return (means.T * p) @ h, p @ means, p @ h

    def gradient(self):
        """Of log Z: the same means, with Gaussian features standardised."""
        both, visible, hidden = self.moments()
        is_real = np.array([kind == "g" for kind in self.kinds])
        loc, scale = (np.repeat(x * is_real, self.widths) for x in (self.loc, self.log_scale))
        scale = np.exp(scale)
        return (both - np.outer(loc, hidden)) / scale[:, None], (visible - loc) / scale, hidden

    def all_rows(self):
        """Every state of the discrete columns, with NaN in the others."""
        options = [[np.nan] if k == "g" else range(2 if k == "b" else k) for k in self.kinds]
        return np.array(list(itertools.product(*options)), float)

    def draw(self, count, seed=0):
        rng, h = np.random.default_rng(seed), states(len(self.c))
        h = h[rng.choice(len(h), count, p=softmax(self.table(self.unknown)[0]))]
        columns = []
        for column, (kind, x) in enumerate(zip(self.kinds, self.inputs(h), strict=True)):
            if kind == "g":
                mean = self.summed_term(column, x)[1][:, 0]
                columns.append(rng.normal(mean, np.exp(self.log_scale[column])))
            else:
                logits = np.hstack([0 * x, x]) if kind == "b" else x
                columns.append((logits + rng.gumbel(size=logits.shape)).argmax(1))
        return self.stored(np.transpose(columns))

    def slopes(self, function, step=1e-6):
        """Central differences of `function()`, in the order of the model's leaves."""
        found = []
        for array in (self.w, self.b, self.c, self.loc, self.log_scale):
            found.append(np.zeros_like(array))
            for index in np.ndindex(array.shape):
                for sign in (1, -1):
                    array[index] += sign * step
                    found[-1][index] += sign * function() / (2 * step)
                    array[index] -= sign * step
        return found[:3] + [slopes[self.real] for slopes in found[3:] if self.real]


def punch(rows, share, seed=0):
    """The rows with NaN in about that share of their cells."""
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)


CATEGORICAL, GAUSSIAN, MIXED = [3] * 3, "ggg", ["g", 3, "b", "g", 2, 1]
KINDS = {"categorical": CATEGORICAL, "gaussian": GAUSSIAN, "mixed": MIXED}
