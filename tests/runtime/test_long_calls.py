import signal
import subprocess
import sys

import jax
import pytest

import jrbm
from tests import oracle

pytestmark = pytest.mark.slow
INTERRUPTED = """
import signal, jax, jrbm
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    jrbm.log_partition(jrbm.init(jax.random.key(0), 50, 45), max_units=45, progress=True)
except KeyboardInterrupt:
    print(float(jrbm.log_partition(jrbm.RBM([[0]], [0], [0]))))
"""


@pytest.mark.optimised
def test_ctrl_c_stops_the_work_and_frees_the_device():
    command = [sys.executable, "-c", INTERRUPTED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            # The bar is drawn at the start, and again after each block.
            frames = 0
            while frames < 3 and (byte := child.stderr.read(1)):
                frames += byte == b"\r"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0].startswith(b"1.38629")
        finally:
            child.kill()


def test_a_bar_shows_only_when_it_is_wanted(capsys):
    jrbm.log_partition(oracle.M)
    jax.jit(lambda: jrbm.log_partition(oracle.M, progress=True))()
    assert capsys.readouterr().err == ""
    jax.grad(lambda params: jrbm.log_partition(params, progress=True))(oracle.M)
    assert "100%" in capsys.readouterr().err
