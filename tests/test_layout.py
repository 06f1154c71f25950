"""Each part of the package imports only from the parts below it."""

import ast
from pathlib import Path

import pytest

import jrbm

ROOT = Path(jrbm.__file__).parent
LOWEST_FIRST = [
    "runtime",
    "layers",
    "model",
    "exact",
    "mcmc",
    "core",
    "train",
    "convert",
    "ising",
    "tables",
    "files",
    "plot",
    "__init__",
    "pickles",
    "dimod",
    "sklearn",
    "__main__",
]
FILES = sorted(ROOT.rglob("*.py"))


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def imported_parts(path):
    """The part of the package that each import in a file names. Imports for types do not count."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if "if TYPE_CHECKING" not in ast.unparse(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "jrbm":
                    yield part if part in LOWEST_FIRST else "__init__"


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_go_one_way(path):
    allowed = LOWEST_FIRST[: LOWEST_FIRST.index(part_of(path)) + 1]
    if path == ROOT / "__init__.py":
        allowed.append("pickles")
    assert set(imported_parts(path)) <= set(allowed)


@pytest.mark.parametrize("path", sorted((ROOT / "mcmc" / "annealing").glob("*.py")))
def test_the_annealer_knows_nothing_of_models(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = [module for module in modules if module.startswith("jrbm")]
    assert all(module.startswith(("jrbm.runtime", "jrbm.mcmc.annealing")) for module in ours)
