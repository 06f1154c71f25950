"""Answers for any layers, in NumPy float64. Nothing here calls the library's arithmetic.

A column is a number of categories, or "b" for binary, "g" for Gaussian, "r" for rectified or "d"
for doubly rectified. In a row, NaN is a hole. There are two oracles:

- `Joint` lists every joint state, with quadrature for real columns, and so uses no closed form.
- `Truth` lists binary hidden states alone, and so reaches any number of visible columns.
"""

import itertools

import numpy as np
from scipy.special import expit, logsumexp, softmax

import jrbm
from tests.oracle import log_sum_and_shares, softplus, states

LEAF_NAMES = {"g": ["loc", "log_scale"], "d": ["log_curvature", "threshold"]}
LOG_NORMAL_AT_ZERO = -np.log(2 * np.pi) / 2
# Gauss-Legendre quadrature from 0 to 12.
_NODES, _MEASURES = np.polynomial.legendre.leggauss(36)
HALF_LINE = 6 * (_NODES + 1)
HALF_LINE_MEASURES = 6 * _MEASURES


def rounded(values, dtype):
    """Returns float64 values that `dtype` holds exactly."""
    return np.float64(values.astype(dtype))


def widths_of(kinds):
    return [1 if isinstance(kind, str) else kind for kind in kinds]


def columns_of(kinds, wanted):
    return [column for column, kind in enumerate(kinds) if kind == wanted]


def discrete_values(kind):
    return np.arange(2 if kind == "b" else kind, dtype=float)


def make_layer(kinds, owner, dtype, shear=None):
    """Returns the library's layer. `owner` has its leaves, with an entry for every column."""
    layers = []
    for kind, run in itertools.groupby(range(len(kinds)), kinds.__getitem__):
        columns = list(run)
        leaves = {name: dtype(getattr(owner, name)[columns]) for name in LEAF_NAMES.get(kind, [])}
        if kind == "g" and shear is not None:
            leaves["shear"] = dtype(shear)
        if isinstance(kind, str):
            classes = {
                "b": jrbm.Binary,
                "g": jrbm.Gaussian,
                "r": jrbm.Rectified,
                "d": jrbm.DoubleRectified,
            }
            layers.append(classes[kind](len(columns), **leaves))
        else:
            layers.append(jrbm.Categorical(len(columns), kind))
    return layers[0] if len(layers) == 1 else jrbm.Mixed(*layers)


def central_differences(function, array, step):
    """Returns the slope of `function()` in each entry of `array`, which it moves and puts back."""
    slopes = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        for sign in (1, -1):
            array[index] += sign * step
            slopes[index] += sign * function() / (2 * step)
            array[index] -= sign * step
    return slopes


def punch(rows, share, seed=0):
    """Returns the rows with NaN in about that share of their cells."""
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)


class Side:
    """One layer of a `Joint`, with random leaves. `columns` holds the column of each feature."""

    def __init__(self, kinds, rng, dtype, sheared=False):
        def draw(scale, *shape):
            return rounded(scale * rng.normal(size=shape), dtype)

        count = len(kinds)
        self.kinds = list(kinds)
        self.dtype = dtype
        self.widths = widths_of(kinds)
        self.columns = np.repeat(np.arange(count), self.widths)
        self.gaussian = columns_of(kinds, "g")
        self.loc = draw(2, count)
        self.log_scale = draw(0.5, count)
        self.log_curvature = draw(0.3, count, 2)
        self.threshold = draw(0.6, count)
        self.shear = None
        if sheared and self.gaussian:
            self.shear = np.tril(draw(0.5, len(self.gaussian), len(self.gaussian)), -1)

    @property
    def layer(self):
        return make_layer(self.kinds, self, self.dtype, self.shear)

    def nodes(self, column):
        """Returns a column's states, or its nodes for quadrature, and the measure of each."""
        kind = self.kinds[column]
        if kind == "g":
            spacing = 0.45 * np.exp(self.log_scale[column])
            return self.loc[column] + spacing * np.arange(-32, 33), np.full(65, spacing)
        if kind == "r":
            return HALF_LINE, HALF_LINE_MEASURES
        if kind == "d":
            return np.append(-HALF_LINE, HALF_LINE), np.tile(HALF_LINE_MEASURES, 2)
        values = discrete_values(kind)
        return values, np.ones_like(values)

    def states(self, row=None):
        """Returns all the states that agree with a row, and the logs of their measures."""
        if row is None:
            row = np.full(len(self.kinds), np.nan)
        options = [self.nodes(i) if np.isnan(x) else ([x], [1.0]) for i, x in enumerate(row)]
        values = np.meshgrid(*[values for values, _ in options], indexing="ij")
        measures = np.meshgrid(*[measures for _, measures in options], indexing="ij")
        return np.stack(values, -1).reshape(-1, len(row)), np.log(measures).sum(0).ravel()

    def plain_features(self, states):
        """Returns the features in the data's units."""
        features = []
        for kind, values in zip(self.kinds, np.asarray(states).T[..., None], strict=True):
            features.append(values if isinstance(kind, str) else values == np.arange(kind))
        return np.hstack(features)

    def features_and_base(self, states):
        """Returns each state's standard features, and its `base`."""
        standard = np.array(states, float)
        real = self.gaussian
        standard[:, real] = (standard[:, real] - self.loc[real]) / np.exp(self.log_scale[real])
        if self.shear is not None:
            standard[:, real] += standard[:, real] @ np.tril(self.shear, -1).T
        base = np.zeros(len(states))
        for column, (kind, x) in enumerate(zip(self.kinds, standard.T, strict=True)):
            if kind == "g":
                base += LOG_NORMAL_AT_ZERO - x**2 / 2 - self.log_scale[column]
            elif kind == "r":
                base += LOG_NORMAL_AT_ZERO - x**2 / 2 + np.log(2)
            elif kind == "d":
                curvature = np.exp(np.where(x > 0, *self.log_curvature[column]))
                base += LOG_NORMAL_AT_ZERO - curvature * x**2 / 2 - self.threshold[column] * abs(x)
        return np.float64(self.plain_features(standard)), base

    def slopes(self, function, step):
        """Returns central differences of `function()`, in the order of the layer's leaves."""
        slopes = []
        for kind, names in LEAF_NAMES.items():
            columns = columns_of(self.kinds, kind)
            if not columns:
                continue
            for name in names:
                slopes.append(central_differences(function, getattr(self, name), step)[columns])
            if kind == "g" and self.shear is not None:
                slopes.append(central_differences(function, self.shear, step))
        return slopes


class Joint:
    """A random model with any two layers, answered from the table of all its joint states."""

    def __init__(self, visible, hidden, scale=0.5, seed=0, dtype=np.float32, sheared=False):
        rng = np.random.default_rng(seed)
        self.dtype = dtype
        self.visible = Side(visible, rng, dtype, sheared)
        self.hidden = Side(hidden, rng, dtype, sheared)
        shape = len(self.visible.columns), len(self.hidden.columns)
        self.w, self.b, self.c = random_parameters(rng, shape, scale, dtype)

    @property
    def params(self):
        fields = [field.astype(self.dtype) for field in (self.w, self.b, self.c)]
        return jrbm.RBM(*fields, self.visible.layer, self.hidden.layer)

    def log_weights(self, v, h):
        """Returns -E, with a row for each v and a column for each h."""
        v, visible_base = self.visible.features_and_base(v)
        h, hidden_base = self.hidden.features_and_base(h)
        return v @ self.w @ h.T + (visible_base + v @ self.b)[:, None] + (hidden_base + h @ self.c)

    def given(self, row=None):
        return Table(self, row)

    def log_z(self):
        return self.given().log_z

    def log_p(self, rows):
        return np.array([self.given(row).log_z for row in rows]) - self.log_z()

    def draw(self, count, seed=0):
        """Returns rows at the nodes, which have the model's own moments."""
        table = self.given()
        rows = np.random.default_rng(seed).choice(table.v, count, p=table.p.sum(1))
        return rounded(rows, self.dtype)

    def slopes(self, function, step=1e-5):
        """Returns central differences of `function()`, in the order of the model's leaves."""
        slopes = [central_differences(function, x, step) for x in (self.w, self.b, self.c)]
        return slopes + self.visible.slopes(function, step) + self.hidden.slopes(function, step)


def random_parameters(rng, shape, scale, dtype):
    """Returns normal weights of that shape, and both biases."""
    return [rounded(scale * rng.normal(size=size), dtype) for size in (shape, *shape)]


class Table:
    """A `Joint`'s distribution given a row. `p` has a row for each v and a column for each h."""

    def __init__(self, model, row):
        self.v, visible_measures = model.visible.states(row)
        self.h, hidden_measures = model.hidden.states()
        self.log_weights = model.log_weights(self.v, self.h)
        log_masses = self.log_weights + visible_measures[:, None] + hidden_measures
        self.log_z = logsumexp(log_masses)
        self.p = softmax(log_masses)
        self.features = model.visible.plain_features(self.v), model.hidden.plain_features(self.h)

    def moments(self):
        """Returns the means of the visible features, the hidden ones, and their products."""
        v, h = self.features
        return self.p.sum(1) @ v, self.p.sum(0) @ h, v.T @ self.p @ h

    def covariance(self):
        return np.cov(self.features[0].T, aweights=self.p.sum(1), ddof=0)

    def entropy(self):
        return self.log_z - (self.p * self.log_weights).sum()

    def mean_of(self, function, layer):
        if layer == "visible":
            return self.p.sum(1) @ function(self.v.T)
        return self.p.sum(0) @ function(self.h.T)


class Truth:
    """A random model with binary hidden units, answered by summing each column out for each `h`."""

    def __init__(self, kinds, num_hidden, scale=1.0, seed=0, dtype=np.float32):
        rng = np.random.default_rng(seed)
        self.kinds = list(kinds)
        self.dtype = dtype
        self.widths = widths_of(kinds)
        self.real = columns_of(kinds, "g")
        shape = sum(self.widths), num_hidden
        self.w, self.b, self.c = random_parameters(rng, shape, scale, dtype)
        self.loc = self.stored(2 * rng.normal(size=len(kinds)))
        self.log_scale = self.stored(0.5 * rng.normal(size=len(kinds)))

    def stored(self, values):
        return rounded(values, self.dtype)

    @property
    def params(self):
        fields = [field.astype(self.dtype) for field in (self.w, self.b, self.c)]
        return jrbm.RBM(*fields, make_layer(self.kinds, self, self.dtype))

    @property
    def unknown(self):
        """The row that is all holes."""
        return np.full(len(self.kinds), np.nan)

    def inputs(self, h):
        """Returns each column's inputs, with a row for each h."""
        return np.split(self.b + h @ self.w.T, np.cumsum(self.widths)[:-1], axis=1)

    def term(self, column, x, value):
        """Returns what a column's value adds to -E for each row of inputs `x`, and its features."""
        kind = self.kinds[column]
        if kind == "g":
            standard = (value - self.loc[column]) / np.exp(self.log_scale[column])
            log_density = LOG_NORMAL_AT_ZERO - standard**2 / 2 - self.log_scale[column]
            return log_density + standard * x[:, 0], [value]
        if kind == "b":
            return (x[:, 0] if value else np.zeros(len(x))), [value]
        return x[:, int(value)], np.eye(kind)[int(value)]

    def summed_term(self, column, x):
        """Returns the same for a column that is summed out, with its mean features."""
        kind = self.kinds[column]
        if kind == "g":
            return x[:, 0] ** 2 / 2, self.loc[column] + np.exp(self.log_scale[column]) * x
        if kind == "b":
            return softplus(x[:, 0]), expit(x)
        return log_sum_and_shares(x)

    def table(self, row):
        """Returns, for each h, the log weight of a row with its holes summed out, and its means."""
        h = states(len(self.c))
        log_weights = np.where(h == 1, self.c, 0).sum(1)
        means = []
        for column, (x, value) in enumerate(zip(self.inputs(h), row, strict=True)):
            if np.isnan(value):
                term, mean = self.summed_term(column, x)
            else:
                term, mean = self.term(column, x, value)
            log_weights = log_weights + term
            means.append(np.broadcast_to(mean, x.shape))
        return log_weights, np.hstack(means)

    def log_z(self):
        return logsumexp(self.table(self.unknown)[0])

    def log_p(self, rows):
        return np.array([logsumexp(self.table(row)[0]) for row in rows]) - self.log_z()

    def impute(self, rows):
        return np.array([softmax(logs) @ means for logs, means in map(self.table, rows)])

    def moments(self):
        """Returns the means of features × h, the features and h, in the data's own units."""
        log_weights, means = self.table(self.unknown)
        h = states(len(self.c))
        p = softmax(log_weights)
        return (means.T * p) @ h, p @ means, p @ h

    def gradient(self):
        """Returns that of log Z: the same means, with Gaussian features standardised."""
        both, visible, hidden = self.moments()
        is_real = np.array([kind == "g" for kind in self.kinds])
        loc = np.repeat(np.where(is_real, self.loc, 0), self.widths)
        scale = np.repeat(np.where(is_real, np.exp(self.log_scale), 1), self.widths)
        return (both - np.outer(loc, hidden)) / scale[:, None], (visible - loc) / scale, hidden

    def all_rows(self):
        """Returns every state of the discrete columns, with holes in the others."""
        options = [[np.nan] if kind == "g" else discrete_values(kind) for kind in self.kinds]
        return np.array(list(itertools.product(*options)), float)

    def draw(self, count, seed=0):
        """Returns exact samples."""
        rng = np.random.default_rng(seed)
        log_weights, _ = self.table(self.unknown)
        h = states(len(self.c))[rng.choice(len(log_weights), count, p=softmax(log_weights))]
        columns = []
        for column, (kind, x) in enumerate(zip(self.kinds, self.inputs(h), strict=True)):
            if kind == "g":
                _, means = self.summed_term(column, x)
                columns.append(rng.normal(means[:, 0], np.exp(self.log_scale[column])))
            else:
                logits = np.hstack([0 * x, x]) if kind == "b" else x
                columns.append((logits + rng.gumbel(size=logits.shape)).argmax(1))
        return self.stored(np.transpose(columns))

    def slopes(self, function, step=1e-6):
        """Returns central differences of `function()`, in the order of the model's leaves."""
        slopes = [central_differences(function, x, step) for x in (self.w, self.b, self.c)]
        if self.real:
            for leaf in (self.loc, self.log_scale):
                slopes.append(central_differences(function, leaf, step)[self.real])
        return slopes


# Visible layers for a `Truth`.
CATEGORICAL = [3, 3, 3]
GAUSSIAN = "ggg"
MIXED = ["g", 3, "b", "g", 2, 1]
KINDS = {"categorical": CATEGORICAL, "gaussian": GAUSSIAN, "mixed": MIXED}

# Each kind on each side, beside others and alone.
MODELS = {
    "binary": lambda **options: Joint("bbbbbb", "bbbbbb", **options),
    "categorical": lambda **options: Joint([3, "b", "b", 4, "b"], ["b", 3, "b", "b", 3], **options),
    "correlated": lambda **options: Joint(["g", "g", 3], ["b", 3], sheared=True, **options),
    "gaussian": lambda **options: Joint("bbbb", "gg", **options),
    "rectified": lambda **options: Joint(["b", 3, "b"], ["r", "b", "g"], **options),
    "double": lambda **options: Joint([3, "b", "b"], "dd", **options),
}
