import json
import platform

import numpy as np
import pytest

from benchmarks import hosts
from tests import oracle
from tests.kernels import kernel_of
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


def test_two_processes_sum_together():
    if not hosts.host_name_is_loopback():
        pytest.skip("the host name does not resolve to loopback, so the processes would leave it")
    params = oracle.random_model(67, 14, 0.5)
    assert kernel_of(params, num_devices=2) == "Factored"
    log_z, moments = oracle.summed(params)
    # One host rounds as an older processor would.
    older = "--xla_cpu_max_isa=AVX" * (platform.machine() == "x86_64")
    for found in map(json.loads, hosts.launch(["-m", "tests.runtime.one_host"], 2, older)):
        assert found["devices"] == 2
        assert_close([found["plain"], found["jit"]], log_z, rtol=2e-6)
        assert_close([found["gradient"], found["moments"]], [moments[0]] * 2)
        assert_close(found["estimate"], oracle.summed(oracle.random_model(12, 9))[0], atol=0.2)
        assert "different parameters" in found["values"]
        assert "different parameters" in found["shapes"]
        assert np.isnan(found["jit, different"])
