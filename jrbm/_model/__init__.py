"""The model, its energies and conditionals, its data, and the one Gibbs sweep."""

from jrbm._model import precision, tempered
from jrbm._model.conditionals import by_column, conditionals, each_group, in_batches
from jrbm._model.data import Data, check_data, column_means, standardise
from jrbm._model.energies import (
    energy,
    free_energy,
    hidden_input,
    hidden_mean,
    log_density,
    log_weight,
    visible_input,
    visible_mean,
)
from jrbm._model.frame import (
    Frame,
    Moments,
    hidden_input_bounds,
    input_bounds,
    map_moments,
    recentre,
    with_finite_biases,
)
from jrbm._model.gibbs import gibbs, gibbs_step, sample_hidden, sample_visible
from jrbm._model.rbm import FIELDS, RBM
from jrbm._model.start import init
from jrbm._model.symmetry import prefers_visible, swap_layers, transpose
from jrbm._model.validation import (
    check_binary,
    check_connections,
    check_finite_biases,
    check_params,
    check_room,
    check_shapes,
    connected,
)
