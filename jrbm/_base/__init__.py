"""Checks, random numbers, long loops and meshes. Nothing here knows of RBMs."""

from jrbm._base import checks, labels, meshes, random, tally
from jrbm._base.blocks import Progress, blocks, closes_over_tracers, is_traced, loop, run, run_whole
from jrbm._base.checks import AnyArray, ArrayLike, as_array, concrete, first_index, nan_unless
from jrbm._base.closures import Closure, close, largest_array
from jrbm._base.compiling import jit_light, jit_once
from jrbm._base.extras import import_extra
from jrbm._base.files import write_atomically
from jrbm._base.linear import linear_map
from jrbm._base.maths import ROUNDING, add_bias, bias_term, dot, per_row, sigmoid, softplus
from jrbm._base.rows import Piece, map_rows
from jrbm._base.sparse import SparseRows, as_table, dense, is_sparse
from jrbm._base.tally import Tally
from jrbm._base.trees import register_leaves
