"""What a model's schema offers. `jrbm.Schema` is the one class that does, and lies in `tables/`."""

from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from jrbm.layers.base import Layer
from jrbm.model.raw_rows import ColumnRanges
from jrbm.runtime.arrays import ArrayLike


class TableSchema(Protocol):
    """The way between a table and a model's states. `jrbm.Schema` describes each member."""

    @property
    def columns(self) -> tuple[Any, ...]: ...

    @property
    def library(self) -> str: ...

    @property
    def array_width(self) -> int | None: ...

    @property
    def names(self) -> tuple[Hashable, ...]: ...

    @property
    def layer(self) -> Layer: ...

    @property
    def ranges(self) -> ColumnRanges | None: ...

    def labels(self, column: Hashable) -> tuple[Any, ...]: ...

    def encode(self, frame: Any, *, handle_unknown: str = ...) -> tuple[np.ndarray, np.ndarray]: ...

    def decode(self, v: ArrayLike) -> Any: ...

    def log_marginal(
        self, params: Any, frame: Any, *, handle_unknown: str = ..., **options: Any
    ) -> np.ndarray: ...
