"""The way round in which a model is annealed: with its layers swapped, if that helps."""

from jrbm.mcmc.tempered import JointStates
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime.arrays import Array


def is_swapped(params: RBM) -> bool:
    """Whether a model is annealed with its layers swapped.

    Flips and the search work best where the hidden layer is binary, and has the fewer states.
    """
    return params.layer.layout.is_binary and prefers_visible(params)


def oriented(params: RBM) -> RBM:
    """Returns the model with its layers as they are annealed."""
    return swap_layers(params) if is_swapped(params) else params


def visible_of(params: RBM, states: JointStates) -> Array:
    """Returns the visible features of `params`, for states of the model that was annealed."""
    return states.hidden if is_swapped(params) else states.visible
