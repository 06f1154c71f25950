"""The kinds of unit. Each gives a few primitives, and all else is written once over them."""

from jrbm._layers import units
from jrbm._layers.binary import Binary
from jrbm._layers.categorical import Categorical
from jrbm._layers.gaussian import Gaussian
from jrbm._layers.holes import Holes, first_holes, hole_basis
from jrbm._layers.layer import Layer, check_layer
from jrbm._layers.layout import Group, Layout, Run, pick
from jrbm._layers.mixed import Mixed, describe, from_description
from jrbm._layers.rectified import DoubleRectified, Rectified
from jrbm._layers.states import cast_states, check_states, check_values, check_width, first_fault
from jrbm._layers.units import Rounded, to_data_units, to_features, to_states
