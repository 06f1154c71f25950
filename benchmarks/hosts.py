"""Starts processes on this machine that join one JAX cluster, over loopback alone."""

import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def host_name_is_loopback():
    """Gloo takes its address from the host name, so a cluster stays local only if this holds."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def launch(program, count, last_flags=""):
    """Runs `python PROGRAM... ADDRESS COUNT INDEX` in each, and returns their last lines.

    The last process also gets `last_flags` for XLA.
    """
    flags = [os.environ.get("XLA_FLAGS", "")] * count
    flags[-1] += f" {last_flags}"
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    children = [
        subprocess.Popen(
            [sys.executable, *program, address, str(count), str(index)],
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags[index].strip()},
        )
        for index in range(count)
    ]
    try:
        outputs = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    if any(child.returncode for child in children):
        raise RuntimeError(f"A process failed: {outputs}")
    return [output.splitlines()[-1] for output in outputs]


def join(pin=False):
    """In a launched process: joins the others, and returns a mesh of all their devices."""
    address, count, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if pin:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    return jax.make_mesh((jax.device_count(),), ("devices",))
