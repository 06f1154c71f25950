"""A folder imports only from those before it, and only what their `__init__` offers."""

import ast
from pathlib import Path

import pytest

import jrbm

ROOT = Path(jrbm.__file__).parent
FOLDERS = ["_base", "_layers", "_model", "_exact", "_anneal", "_train", "_io"]
FILES = sorted(ROOT.rglob("*.py"))


def imports(path):
    """Each dotted name that a file imports from the library, without the leading `jrbm`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1:] for name in names if name[0] == "jrbm")


def test_the_folders_are_those_listed():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(FOLDERS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_go_one_way_and_through_the_front_door(path):
    own = path.relative_to(ROOT).parts[0]
    allowed = FOLDERS[: FOLDERS.index(own)] if own in FOLDERS else FOLDERS
    for name in imports(path):
        if own in FOLDERS:
            assert name[:1] in [[folder] for folder in [*allowed, own]], name
        if name[1:] and name[0] in allowed:
            offered = [each[-1] for each in imports(ROOT / name[0] / "__init__.py")]
            assert len(name) == 2, name
            assert name[1] in offered, name
