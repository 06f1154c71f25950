"""The cost of importing the library, and of scoring a large CSV file."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness

_IMPORT = "import jax, time; t = time.perf_counter(); import jrbm; print(time.perf_counter() - t)"


def importing():
    """What `import jrbm` adds to `import jax`: under 0.3 s."""
    times = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    yield {"seconds": statistics.median(times)}


def csv():
    """A CSV file of 784 columns, one cell in 1,000 empty: under 2,000 MB, in linear time."""
    digits = np.load(harness.reference("mnist_test.npy"))[:1000].astype(str)
    digits[np.random.default_rng(0).random(digits.shape) < 0.001] = ""
    thousand = "".join(",".join(row) + "\n" for row in digits)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.csv"
        model = harness.reference("mnist_784x20.safetensors")
        command = [sys.executable, "-m", "jrbm", model, path]
        for count in (25, 100):
            path.write_text(thousand * count)
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
                _, status, usage = os.wait4(child.pid, 0)
            if status:
                sys.exit("The command failed.")
            peak = harness.resident_megabytes(usage)
            yield {"rows": 1000 * count, "seconds": time.perf_counter() - started, "peak MB": peak}


if __name__ == "__main__":
    harness.main(__doc__, importing, csv)
