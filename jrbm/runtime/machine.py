"""The device that a call will run on, and its memory."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax

_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In bytes. Asking the system takes longer than a call that needs no more.
_SURELY_FREE = 2**20


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def _container_limit() -> float:
    """The least limit of this process's control groups and their parents, in either version."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    path = _CONTROL_GROUPS / controllers / folder.relative_to("/") / name
                    limits.append(int(path.read_text()))
    return min(limits)


def memory_size() -> float:
    """The default device's memory in bytes, or infinity where the system does not say."""
    if limit := (default_device().memory_stats() or {}).get("bytes_limit"):
        return limit
    if os.name != "posix":
        return math.inf
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _container_limit())


def check_memory(num_bytes: int, subject: str, remedy: str) -> None:
    """XLA would abort the process, or the system would kill it."""
    if num_bytes > _SURELY_FREE and num_bytes > (limit := memory_size()):
        raise ValueError(
            f"{subject} needs {num_bytes / 1e9:.3g} GB, but the limit is the device's memory of "
            f"{limit / 1e9:.3g} GB. {remedy}"
        )
