"""Conversion to and from scikit-learn's `BernoulliRBM`, whose energy is that of a binary `RBM`."""

from typing import TYPE_CHECKING

import numpy as np

from jrbm.model.checks import check_finite_biases, check_params
from jrbm.model.rbm import RBM
from jrbm.runtime.checks import import_extra
from jrbm.runtime.public import public_function

if TYPE_CHECKING:
    from sklearn.neural_network import BernoulliRBM


def check_binary(params: RBM, caller: str) -> RBM:
    """Returns checked `params` with two binary layers and finite biases, as `caller` needs."""
    params = check_params(params)
    for name, layer in {"visible": params.layer, "hidden": params.hidden_layer}.items():
        if not layer.layout.is_binary:
            raise ValueError(
                f"{caller} can express only binary units, but the {name} layer is {layer}. Use the "
                "model as it is, or keep it with jrbm.save."
            )
    return check_finite_biases(params, caller)


@public_function
def from_sklearn(estimator: "BernoulliRBM") -> RBM:
    """Returns a copy of the model inside a fitted `sklearn.neural_network.BernoulliRBM`.

    Examples:
        >>> import jrbm
        >>> from sklearn.neural_network import BernoulliRBM
        >>> estimator = BernoulliRBM(n_components=2).fit([[0, 1, 1], [1, 0, 0]])
        >>> jrbm.from_sklearn(estimator).weights.shape
        (3, 2)
    """
    neural_network = import_extra("sklearn.neural_network", "sklearn")
    if not isinstance(estimator, neural_network.BernoulliRBM):
        raise ValueError(
            f"estimator is a {type(estimator).__name__}, not a BernoulliRBM. "
            "From a pipeline, pass the step that is one."
        )
    if not hasattr(estimator, "components_"):
        raise ValueError("The BernoulliRBM is not fitted yet. Call its fit(X) first.")
    # `partial_fit` changes these arrays in place.
    params = RBM(
        weights=estimator.components_.T.copy(),
        visible_bias=estimator.intercept_visible_.copy(),
        hidden_bias=estimator.intercept_hidden_.copy(),
    )
    return check_params(params)


def to_sklearn(params: RBM) -> "BernoulliRBM":
    """Returns a fitted `BernoulliRBM` for a binary model, which can transform, sample and train on.

    Weights outside the model's connections are 0, but further training there does not keep them so.
    If the model has a schema, the estimator gets its column names, and refuses other frames.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.to_sklearn(model).transform([[1, 0]]).round(2))
        [[0.62 0.15]]
    """
    params = check_binary(params, "to_sklearn")
    num_visible, num_hidden = params.weights.shape
    estimator = import_extra("sklearn.neural_network", "sklearn").BernoulliRBM(num_hidden)
    estimator.components_ = np.array(params.weights.T, order="F")
    estimator.intercept_visible_ = np.array(params.visible_bias)
    estimator.intercept_hidden_ = np.array(params.hidden_bias)
    estimator.h_samples_ = np.zeros((estimator.batch_size, num_hidden), params.weights.dtype)
    estimator.n_features_in_ = num_visible
    estimator._n_features_out = num_hidden
    # scikit-learn knows only names that are text.
    if params.schema is not None and all(isinstance(name, str) for name in params.schema.names):
        estimator.feature_names_in_ = np.array(params.schema.names, object)
    return estimator
