"""Model files, other libraries' models, and tables of data."""

from jrbm._io import grids
from jrbm._io.convert import from_sklearn, from_spins, to_sklearn, to_spins
from jrbm._io.files import load, load_schema, save
from jrbm._io.frames import library_of, like
from jrbm._io.logos import draw_logos
from jrbm._io.schema import Schema, check_schema, encode_without, fill, stays_sparse
from jrbm._io.table import Table, read_table
