"""The kinds of unit. Each gives a few primitives, and all else is written once over them."""

from jrbm._layers.binary import BINARY, Binary
from jrbm._layers.layer import Group, Layer, Recentring
from jrbm._layers.states import check_features, check_values, check_width
