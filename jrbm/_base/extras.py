"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module.partition(".")[0]}. Install it with: pip install "jrbm[{extra}]" '
            f'(in a clone, pip install ".[{extra}]")'
        ) from error
