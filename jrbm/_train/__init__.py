"""Losses, and `fit` with its methods."""

from jrbm._train import results
from jrbm._train.early_stopping import fit_with_held_out, hold_out, weight_decay_for
from jrbm._train.fit import fit
from jrbm._train.losses import contrastive_loss
from jrbm._train.results import FitResult, History
from jrbm._train.state import FitState
