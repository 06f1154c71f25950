"""A known cell is never changed, whatever its dtype and its library."""

import sys
from decimal import Decimal

import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jrbm import Schema
from jrbm.sklearn import RBMDensity

ROWS = 8


def whole(bits, is_signed):
    least = -(2 ** (bits - 1)) * is_signed
    return st.integers(least, least + 2**bits - 1)


def real(bits):
    return st.floats(-(2.0**12), 2.0**12, width=bits, allow_subnormal=False)


WORDS, FLAGS = st.sampled_from(["NA", "", " x", "1", "=A1", "é"]), st.booleans()
DECIMALS = st.decimals(-1000, 1000, places=3)
INTEGERS = [
    (f"{kind}{n}", whole(n, kind == "Int")) for kind in ("Int", "UInt") for n in (8, 32, 64)
]
PANDAS = [
    *INTEGERS,
    *[(f"{name.lower()}[pyarrow]", values) for name, values in INTEGERS],
    *[(name, real(32)) for name in ("float32", "Float32", "float[pyarrow]", "Sparse[float32]")],
    *[(name, real(64)) for name in ("float64", "Float64", "object")],
    *[(name, WORDS) for name in ("object", "str", "string", "string[pyarrow]", "category")],
    *[(name, FLAGS) for name in ("object", "boolean", "bool[pyarrow]", "category")],
    ("object", whole(64, True)),
    ("object", DECIMALS),
    ("category", whole(64, True)),
]
POLARS = [
    *[(getattr(pl, name), values) for name, values in INTEGERS],
    (pl.Int128, whole(100, True)),
    (pl.Float32, real(32)),
    (pl.Float64, real(64)),
    (pl.Decimal(10, 3), DECIMALS),
    (pl.Boolean, FLAGS),
    *[(dtype, WORDS) for dtype in (pl.String, pl.Categorical)],
    (pl.Enum(["é", "NA", "", " x", "1", "=A1", "spare"]), WORDS),
]
CASES = [(pd, *case) for case in PANDAS] + [(pl, *case) for case in POLARS]


def untrained(frame, **options):
    """Holes are filled by the same code whatever the weights, so none is trained."""
    return RBMDensity(1, num_steps=0, random_state=0, **options).fit(frame)


@pytest.mark.parametrize(
    ("library", "dtype", "values"), CASES, ids=[f"{x.__name__}-{y}" for x, y, _ in CASES]
)
@settings(max_examples=4)
@given(data=st.data())
def test_impute_returns_every_known_cell_as_it_came(library, dtype, values, data):
    cells = data.draw(st.lists(values, min_size=ROWS, max_size=ROWS))
    holes = data.draw(st.sets(st.integers(0, ROWS - 1), min_size=1, max_size=3))
    cells = [None if row in holes else cell for row, cell in enumerate(cells)]
    frame = library.DataFrame({"x": library.Series(cells, dtype=dtype), "y": list("ab") * 4})
    before = frame["x"].to_list()
    model = untrained(frame)
    filled = model.impute(frame)
    assert type(filled) is type(frame)
    assert list(filled.dtypes) == list(frame.dtypes)
    for row, (old, new) in enumerate(zip(before, filled["x"].to_list(), strict=True)):
        assert not pd.isna(new) if row in holes else (type(new), new) == (type(old), old)
    assert repr(frame["x"].to_list()) == repr(before)
    assert np.isfinite(model.score_samples(filled)).all()
    assert np.isfinite(model.score_samples(model.sample(5))).all()


@pytest.mark.parametrize("library", [pd, pl])
def test_integers_do_not_pass_through_floats(library):
    labels = [2**60, 2**60 + 1, 2**60 + 2]
    schema = Schema.infer(library.DataFrame({"id": labels}), categorical=["id"])
    assert schema.labels("id") == tuple(labels)
    assert schema.decode([[2], [0]])["id"].to_list() == [labels[2], labels[0]]
    for cells, name in [
        ([1_700_000_000_000_000_001 + 7 * n for n in range(30)], "Int64"),
        ([2**64 - 1 - n for n in range(30)], "UInt64"),
    ]:
        series = library.Series([None, *cells], dtype=name if library is pd else getattr(pl, name))
        frame = library.DataFrame({"x": series})
        first, *others = untrained(frame).impute(frame)["x"].to_list()
        assert others == cells
        assert min(cells) <= first <= max(cells)


@pytest.mark.filterwarnings("ignore:Some cells are not among")
def test_fractions_stay_in_a_column_that_was_whole():
    model = untrained(pd.DataFrame({"x": np.arange(40)}))
    filled = model.impute(pd.DataFrame({"x": pd.Series([1.4, pd.NA, 2.75], dtype=object)}))
    assert filled["x"][::2].tolist() == [1.4, 2.75]
    cells = [Decimal("1.40"), None, Decimal("2.75")]
    assert model.impute(pl.DataFrame({"x": cells}))["x"].to_list()[::2] == cells[::2]


COLUMNS = {"n": [0, 3, 0, 7], "wet": [True, False, True, True], "kind": list("abab")}
HOLED = {"n": [0, 3], "wet": [None, False], "kind": [None, None]}


@pytest.mark.parametrize("trained_on", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pl.DataFrame,
        lambda x: pd.DataFrame(x).astype({"n": "Sparse[int64]"}),
        lambda x: pd.DataFrame(x).convert_dtypes(dtype_backend="pyarrow"),
        lambda x: narwhals.from_native(pl.DataFrame(x)),
    ],
    ids=["pandas", "polars", "sparse", "arrow", "narwhals"],
)
def test_a_frame_comes_back_as_its_own_kind(trained_on, make):
    frame = make(HOLED)
    filled = untrained(trained_on(COLUMNS)).impute(frame)
    assert type(filled) is type(frame)
    assert [filled[name].to_list() for name in ("n", "wet")] == [[0, 3], [True, False]]
    assert set(filled["kind"].to_list()) <= {"a", "b"}
    assert len(untrained(make(COLUMNS)).sample(3)) == 3


def test_a_mask_is_not_taken_for_names():
    rows, mask = np.random.default_rng(0).integers(2, 5, size=(20, 3)), [False, False, True]
    assert Schema.infer(rows, ignore=mask).names == (0, 1)
    assert Schema.infer(rows, categorical=mask) == Schema.infer(rows, categorical=[2])
    assert Schema.infer(rows % 2, real=np.array(mask)) == Schema.infer(rows % 2, real=[2])
    with pytest.raises(ValueError, match="no mask of all 3"):
        Schema.infer(rows, ignore=[True])


def test_a_missing_library_is_named(monkeypatch):
    schema = Schema.infer(pd.DataFrame({"x": [1.5, 2]}))
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"pip install pandas$"):
        schema.decode([[0.5]])
