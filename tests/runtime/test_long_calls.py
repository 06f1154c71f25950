import jax
import pytest

import jrbm
from tests import oracle
from tests.interrupting import output_after_ctrl_c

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
    assert output_after_ctrl_c(INTERRUPTED, num_frames=3).startswith(b"1.38629")


def test_a_bar_shows_only_when_it_is_wanted(capsys):
    jrbm.log_partition(oracle.M)
    jax.jit(lambda: jrbm.log_partition(oracle.M, progress=True))()
    assert capsys.readouterr().err == ""
    jax.grad(lambda params: jrbm.log_partition(params, progress=True))(oracle.M)
    assert "100%" in capsys.readouterr().err
