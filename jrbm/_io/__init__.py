"""Model files, other libraries' models, and tables of data."""

from jrbm._io import frames, pictures, schema, weighted
from jrbm._io.convert import from_sklearn, to_sklearn
from jrbm._io.files import load, load_schema, save
from jrbm._io.schema import Schema, check_schema
from jrbm._io.spins import from_ising, from_spins, to_ising, to_spins
from jrbm._io.table import Table, read_table
