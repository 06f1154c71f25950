"""Arrays, checks, random numbers, programs, long loops and meshes. Nothing here knows of RBMs."""

from jrbm._base import checks, labels, machine, meshes, random, tally, xp
from jrbm._base.arrays import (
    Array,
    ArrayLike,
    SparseRows,
    as_array,
    as_table,
    concrete,
    dense,
    is_key,
    is_sparse,
    is_spread,
    key_words,
    localised,
    select,
)
from jrbm._base.checks import first_index, import_extra, nan_unless
from jrbm._base.closures import Closure, close, largest_array, structure_of
from jrbm._base.compiling import (
    entry,
    for_many_calls,
    host_or_jit,
    is_traced,
    jit,
    suits_host,
    to_device,
    to_host,
)
from jrbm._base.files import write_atomically
from jrbm._base.loops import Progress, blocks, run, run_whole
from jrbm._base.machine import check_memory
from jrbm._base.maths import (
    ROUNDING,
    add_bias,
    bias_term,
    cholesky,
    dot,
    inner,
    invert_triangle,
    log_softmax,
    logsumexp,
    per_row,
    sigmoid,
    softmax,
    softplus,
)
from jrbm._base.primitives import linear_map, per_platform
from jrbm._base.rows import Piece, compiled, compiled_heavy, map_rows, padded_count
from jrbm._base.tally import Tally
from jrbm._base.trees import bind, choice, register_leaves
