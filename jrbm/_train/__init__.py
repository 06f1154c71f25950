"""Losses, and `fit` with its methods."""

from jrbm._train.fit import fit
from jrbm._train.history import History
from jrbm._train.losses import contrastive_loss, log_pseudolikelihood
from jrbm._train.results import FitResult
from jrbm._train.state import FitState
