"""Runs what the README, the manual and the notebooks show. Pytest itself runs the docstrings."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

import jrbm
from benchmarks import hosts
from tests import compiling

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, fence="python"):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def test_the_cluster_example():
    if not hosts.host_name_is_loopback():
        pytest.skip("the host name does not resolve to loopback, so the processes would leave it")
    (example,) = examples(ROOT / "docs/devices.md", 'python title="cluster.py"')
    first, second = hosts.launch(["-c", compiling.first_line("quick") + example], 2)
    assert float(first) == float(second) > 0


@pytest.fixture(scope="module")
def kernel():
    """The notebooks share it, since their imports take as long as a short one does."""
    manager = KernelManager()
    manager.start_kernel(cwd=ROOT)
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_keep_their_pictures(path, kernel, request):
    notebook = nbformat.read(path, as_version=4)
    if "JRBM_REFERENCE_DIR" in str(notebook):
        request.getfixturevalue("reference")
    assert "image/png" in str(notebook)
    forget_names = nbformat.v4.new_code_cell(compiling.first_line("light") + "%reset -f")
    notebook.cells.insert(0, forget_names)
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    expected = {
        *jrbm.__all__,
        "sklearn.RBMDensity",
        "dimod.ExactSolver",
        "dimod.AnnealingSampler",
    } - {"ising"}
    expected |= {f"ising.{name}" for name in jrbm.ising.__all__}
    assert sorted(re.findall(r"^::: jrbm\.([\w.]+)", page, re.M)) == sorted(expected)


def test_importing_is_light():
    script = (
        "import sys, jax, jrbm;"
        "late = {'matplotlib', 'sklearn', 'narwhals', 'dimod', 'optax', 'jax.scipy.sparse.linalg'};"
        "print(late & set(sys.modules));"
        # JAX refuses this once a backend has started.
        "jax.config.update('jax_num_cpu_devices', 3);"
        "print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n3\n"
