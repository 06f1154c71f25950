"""The device that a call will run on, and its memory."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax
import numpy as np

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# In bytes. Asking the system takes longer than a call that needs no more than this.
_SURELY_FREE = 2**20


def default_device() -> jax.Device:
    """Returns the device that new arrays go to, which `jax.default_device` may have changed."""
    chosen = jax.default_device.value
    if hasattr(chosen, "platform"):
        return chosen
    # It is the name of a platform, or None for the default one.
    return jax.local_devices(backend=chosen)[0]


def count_cores() -> int:
    """Returns how many of the host's cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def has_avx512() -> bool:
    """Whether this CPU has vectors of 512 bits, of which XLA by default uses only half."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return "AVX512F" in present or "X86_V4" in present


def _container_limit() -> float:
    """Returns the least memory limit of this process's control groups, and of their parents."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Only version 1 of control groups names its controllers.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    path = _CONTROL_GROUPS / controllers / folder.relative_to("/") / name
                    limits.append(int(path.read_text()))
    return min(limits)


def memory_size() -> float:
    """Returns the default device's memory in bytes, or infinity if the system does not say."""
    statistics = default_device().memory_stats()
    if statistics and statistics.get("bytes_limit"):
        return statistics["bytes_limit"]
    if os.name != "posix":
        return math.inf
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, _container_limit())


def check_memory(num_bytes: float, subject: str, remedy: str) -> None:
    """Raises if `subject` needs more memory than there is, since XLA would abort the process."""
    if num_bytes <= _SURELY_FREE:
        return
    limit = memory_size()
    if num_bytes > limit:
        raise ValueError(
            f"{subject} needs {num_bytes / 1e9:.3g} GB, but the limit is the device's memory of "
            f"{limit / 1e9:.3g} GB. {remedy}"
        )
