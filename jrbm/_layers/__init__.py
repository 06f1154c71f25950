"""The kinds of unit. Each gives a few primitives, and all else is written once over them."""

from jrbm._layers.binary import BINARY, Binary
from jrbm._layers.categorical import Categorical
from jrbm._layers.descriptions import describe, from_description
from jrbm._layers.gaussian import Gaussian
from jrbm._layers.layer import Group, Layer, pick
from jrbm._layers.mixed import Mixed
from jrbm._layers.states import (
    cast_states,
    check_features,
    check_layer,
    check_states,
    check_values,
    check_width,
    first_fault,
    map_features,
    to_features,
)
