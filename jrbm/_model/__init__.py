"""The model, its energies and conditionals, its data, and the one Gibbs sweep."""

from jrbm._model import precision, tempered
from jrbm._model.conditionals import conditionals, log_pseudolikelihood, sampled_pseudolikelihood
from jrbm._model.couplings import couplings
from jrbm._model.data import Data, Rows, check_data, column_means, fold_rows, pad_rows
from jrbm._model.energies import (
    energy,
    hidden_input,
    hidden_means,
    log_base,
    log_density,
    log_weight,
    map_states,
    means_given_other,
    terms_per_row,
    visible_input,
    visible_mean,
)
from jrbm._model.frame import Frame, Moments, Side, input_bounds, recentre, with_finite_biases
from jrbm._model.gibbs import gibbs, gibbs_step, sample_hidden, sample_visible
from jrbm._model.rbm import FIELDS, RBM, SIDES, fewest_bits, is_heavy, prefers_visible, swap_layers
from jrbm._model.start import init, standardise
from jrbm._model.validation import (
    check_connections,
    check_finite_biases,
    check_params,
    check_room,
    check_shapes,
    connected,
    for_results,
    transpose,
    without_units,
)
