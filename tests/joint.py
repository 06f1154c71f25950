"""Any model's joint distribution as one table, in NumPy float64, with quadrature for real columns.

A column is a number of categories, or "b" for binary, "g" for Gaussian, "r" for rectified or "d"
for doubly rectified. Nothing here calls the library's arithmetic, or uses a closed form.
"""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax

import jrbm

_NODES, _SPACINGS = np.polynomial.legendre.leggauss(36)


def _half_line(end):
    return (_NODES + 1) * end / 2, _SPACINGS * end / 2


class Side:
    def __init__(self, kinds, rng, dtype, sheared=False):
        def draw(scale, *shape):
            return np.float64((scale * rng.normal(size=shape)).astype(dtype))

        self.kinds, self.dtype, count = list(kinds), dtype, len(kinds)
        self.widths = [1 if isinstance(kind, str) else kind for kind in kinds]
        self.columns = np.repeat(np.arange(count), self.widths)
        self.gaussian = [i for i, kind in enumerate(kinds) if kind == "g"]
        self.loc, self.log_scale = draw(2, count), draw(0.5, count)
        self.log_curvature, self.threshold = draw(0.3, count, 2), draw(0.6, count)
        self.shear = np.tril(draw(0.5, *[len(self.gaussian)] * 2), -1) if sheared else None

    @property
    def layer(self):
        def part(kind, own):
            if kind == "g":
                leaves = {"loc": self.loc[own], "log_scale": self.log_scale[own]}
                leaves |= {} if self.shear is None else {"shear": self.shear}
                return jrbm.Gaussian(len(own), **{n: self.dtype(x) for n, x in leaves.items()})
            if kind == "d":
                leaves = {n: self.dtype(getattr(self, n)[own]) for n in self.leaves("d")}
                return jrbm.DoubleRectified(len(own), **leaves)
            simple = {"b": jrbm.Binary, "r": jrbm.Rectified}.get(kind)
            return simple(len(own)) if simple else jrbm.Categorical(len(own), kind)

        runs = itertools.groupby(range(len(self.kinds)), self.kinds.__getitem__)
        parts = [part(kind, list(own)) for kind, own in runs]
        return parts[0] if len(parts) == 1 else jrbm.Mixed(*parts)

    def leaves(self, kind):
        sheared = ["shear"] * (self.shear is not None)
        return ["loc", "log_scale", *sheared] if kind == "g" else ["log_curvature", "threshold"]

    def nodes(self, column):
        """Its states, and the measure of each."""
        kind = self.kinds[column]
        if kind == "g":
            spacing = 0.45 * np.exp(self.log_scale[column])
            return self.loc[column] + spacing * np.arange(-32, 33), np.full(65, spacing)
        if kind in ("r", "d"):
            x, spacings = _half_line(12)
            return (x, spacings) if kind == "r" else (np.append(-x, x), np.tile(spacings, 2))
        count = 2 if kind == "b" else kind
        return np.arange(count, dtype=float), np.ones(count)

    def states(self, row=None):
        """All that agree with a row whose holes are NaN, and the logs of their measures."""
        row = np.full(len(self.kinds), np.nan) if row is None else row
        each = [self.nodes(i) if np.isnan(x) else ([x], [1.0]) for i, x in enumerate(row)]
        values, measures = (np.meshgrid(*x, indexing="ij") for x in zip(*each, strict=True))
        return np.stack(values, -1).reshape(-1, len(row)), np.log(measures).sum(0).ravel()

    def plain_features(self, states):
        """In the data's units."""
        pairs = zip(self.kinds, np.transpose(np.asarray(states)), strict=True)
        return np.hstack([x[:, None] == range(k) if k != str(k) else x[:, None] for k, x in pairs])

    def features_and_base(self, states):
        own, base, real = np.array(states, float), np.zeros(len(states)), self.gaussian
        own[:, real] = (own[:, real] - self.loc[real]) / np.exp(self.log_scale[real])
        if self.shear is not None:
            own[:, real] += own[:, real] @ np.tril(self.shear, -1).T
        for column, (kind, x) in enumerate(zip(self.kinds, own.T, strict=True)):
            if kind == "d":
                curvature = np.exp(np.where(x > 0, *self.log_curvature[column]))
                base += -curvature * x**2 / 2 - self.threshold[column] * abs(x)
            elif kind in ("g", "r"):
                base += -(x**2) / 2 + (np.log(2) if kind == "r" else -self.log_scale[column])
            base -= (kind in ("g", "r", "d")) * np.log(2 * np.pi) / 2
        return np.float64(self.plain_features(own)), base


class Joint:
    def __init__(self, visible, hidden, scale=0.5, seed=0, dtype=np.float32, sheared=False):
        rng, self.dtype = np.random.default_rng(seed), dtype
        self.visible, self.hidden = (
            Side(kinds, rng, dtype, sheared and "g" in list(kinds)) for kinds in (visible, hidden)
        )
        shape = len(self.visible.columns), len(self.hidden.columns)
        self.w, self.b, self.c = (
            np.float64((scale * rng.normal(size=size)).astype(dtype)) for size in (shape, *shape)
        )

    @property
    def params(self):
        fields = (x.astype(self.dtype) for x in (self.w, self.b, self.c))
        return jrbm.RBM(*fields, self.visible.layer, self.hidden.layer)

    def log_weights(self, v, h):
        """-E, with a row for each v and a column for each h."""
        (v, own), (h, other) = self.visible.features_and_base(v), self.hidden.features_and_base(h)
        return v @ self.w @ h.T + (own + v @ self.b)[:, None] + (other + h @ self.c)

    def given(self, row=None):
        return Table(self, row)

    def log_z(self):
        return self.given().log_z

    def log_p(self, rows):
        return np.array([self.given(row).log_z for row in rows]) - self.log_z()

    def draw(self, count, seed=0):
        """Rows at the nodes, which have the model's own moments."""
        table = self.given()
        rows = np.random.default_rng(seed).choice(table.v, count, p=table.p.sum(1))
        return np.float64(rows.astype(self.dtype))

    def slopes(self, function, step=1e-5):
        """Central differences of `function()`, in the order of the model's leaves."""
        arrays = [(x, slice(None)) for x in (self.w, self.b, self.c)]
        for side, kind in itertools.product((self.visible, self.hidden), "gd"):
            if own := [i for i, each in enumerate(side.kinds) if each == kind]:
                names = side.leaves(kind)
                arrays += [(getattr(side, n), slice(None) if n == "shear" else own) for n in names]
        found = []
        for array, own in arrays:
            slopes = np.zeros_like(array)
            for index in np.ndindex(array.shape):
                for sign in (1, -1):
                    array[index] += sign * step
                    slopes[index] += sign * function() / (2 * step)
                    array[index] -= sign * step
            found.append(slopes[own])
        return found


class Table:
    """The joint distribution, given the known columns of a row."""

    def __init__(self, model, row):
        (self.v, rows), (self.h, columns) = model.visible.states(row), model.hidden.states()
        self.log_weights = model.log_weights(self.v, self.h)
        logs = self.log_weights + rows[:, None] + columns
        self.log_z, self.p = logsumexp(logs), softmax(logs)
        self.features = model.visible.plain_features(self.v), model.hidden.plain_features(self.h)

    def moments(self):
        v, h = self.features
        return self.p.sum(1) @ v, self.p.sum(0) @ h, v.T @ self.p @ h

    def covariance(self):
        return np.cov(self.features[0].T, aweights=self.p.sum(1), ddof=0)

    def entropy(self):
        return self.log_z - (self.p * self.log_weights).sum()

    def mean_of(self, function, layer):
        states, p = (self.v, self.p.sum(1)) if layer == "visible" else (self.h, self.p.sum(0))
        return p @ function(states.T)


# Each kind on each side, beside others and alone.
MODELS = {
    "binary": lambda **options: Joint("bbbbbb", "bbbbbb", **options),
    "categorical": lambda **options: Joint([3, "b", "b", 4, "b"], ["b", 3, "b", "b", 3], **options),
    "correlated": lambda **options: Joint(["g", "g", 3], ["b", 3], sheared=True, **options),
    "gaussian": lambda **options: Joint("bbbb", "gg", **options),
    "rectified": lambda **options: Joint(["b", 3, "b"], ["r", "b", "g"], **options),
    "double": lambda **options: Joint([3, "b", "b"], "dd", **options),
}
