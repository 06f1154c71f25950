"""Long loops, run in short blocks so that they show progress and stop on Ctrl-C.

One long XLA call cannot be interrupted, and a callback inside it miscounts under `grad` and
sharding. So a loop that is not traced is a Python loop over short compiled calls. A traced one is a
single `fori_loop`. Both take the same steps, and give the same result.

A loop's `step(index, carry)` returns the next carry. It is a `Partial` of a module-level function,
so that its arrays are arguments of the compiled loop, and new values of them compile nothing.
"""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.arrays import Scalar, to_host
from jrbm.runtime.compiling import call_compiled, for_many_calls, is_traced, jit, to_device
from jrbm.runtime.machine import count_cores

Carry = TypeVar("Carry")

# The length of one compiled call, which is also how long Ctrl-C may have to wait.
_BLOCK_SECONDS = 0.2
# A bar that nobody asked for appears only after this long.
_QUIET_SECONDS = 2.0
# Hosts must launch the same calls, so they cannot each size blocks by their own clock.
_STEPS_PER_BLOCK_ACROSS_HOSTS = 16


class Progress:
    """A progress bar over `total` units of work, for use in a `with` block.

    With `show=None` it appears late, and only in a terminal or a notebook. A traced call has none.

    Attributes:
        weight: The units that one step counts for. Set it before a loop whose steps differ in cost
            from those of the loop before.
    """

    def __init__(self, description: str, total: float, show: bool | None) -> None:
        self.weight = 1.0
        self._bar = None
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        is_watched = is_terminal or "ipykernel" in sys.modules
        is_wanted = is_watched if show is None else show
        if is_wanted and not is_traced():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=description,
                total=total,
                delay=0 if show else _QUIET_SECONDS,
                leave=bool(show),
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            )

    def advance(self, steps: float) -> None:
        """Moves the bar on by so many steps, but not past its end."""
        if self._bar is not None:
            remaining = (self._bar.total or 0) - self._bar.n
            self._bar.update(min(steps * self.weight, remaining))

    def reach(self, done: float) -> None:
        """Moves the bar on to so many units, unless it is already there."""
        if self._bar is not None:
            self._bar.update(max(done - self._bar.n, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def run_loop(
    step: Partial,
    carry: Carry,
    num_steps: Scalar | int,
    bar: Progress,
    on_host: bool = False,
    is_heavy: bool = False,
) -> Carry:
    """Applies `carry = step(index, carry)` for each index, and returns the last carry.

    Args:
        step: The body of the loop.
        carry: A pytree of arrays. If it comes from the host, the result goes back there.
        num_steps: The length of the loop. If it is traced, the loop has no gradient.
        bar: It is advanced by one for each step.
        on_host: Whether the loop may run in NumPy. For that, `step` must be written with `xp`.
        is_heavy: As in `compiling.jit`.
    """
    if xp.has_tracers(num_steps):
        return traced_loop(step, carry, num_steps)
    num_steps = int(num_steps)
    if on_host and xp.is_host(step, carry):
        with np.errstate(all="ignore"):
            carry = xp.loop(0, num_steps, step, carry)
        bar.advance(num_steps)
        return carry
    if is_traced(step, carry):
        return run_traced_loop(step, carry, num_steps)

    came_from_host = xp.is_host(carry)
    reported = 0
    for done, latest in run_in_blocks(step, carry, num_steps, is_heavy=is_heavy):
        bar.advance(done - reported)
        reported = done
        carry = latest
    return to_host(carry) if came_from_host else carry


def run_in_blocks(
    step: Partial,
    carry: Carry,
    num_steps: int,
    *,
    done: int = 0,
    pause_every: int | None = None,
    is_heavy: bool = False,
) -> Iterator[tuple[int, Carry]]:
    """Runs a loop that is not traced. After each block it yields the steps done, and the carry.

    It starts after `done` steps. A block also ends at each multiple of `pause_every`.
    """
    step = for_many_calls(step)
    leaves = jax.tree.leaves(carry)
    is_on_one_host = all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)
    block_size = 1 if is_on_one_host else _STEPS_PER_BLOCK_ACROSS_HOSTS
    while done < num_steps:
        stop = min(done + block_size, num_steps)
        if pause_every:
            next_pause = (done // pause_every + 1) * pause_every
            stop = min(stop, next_pause)
        started = time.perf_counter()
        carry = call_compiled(Partial(_run_steps), step, carry, done, stop, is_heavy=is_heavy)
        jax.block_until_ready(carry)
        if is_on_one_host:
            seconds = max(time.perf_counter() - started, 1e-6)
            block_size = max(1, int((stop - done) * _BLOCK_SECONDS / seconds))
        done = stop
        yield done, carry


def run_loops_in_threads(
    step: Partial, carries: list[Carry], num_steps: int, bar: Progress
) -> list[Carry]:
    """Runs an untraced loop from each of some carries, side by side on the cores of a CPU.

    It is for a heavy step that XLA keeps on one core. The results are on the host.
    """
    step = for_many_calls(step)
    is_cancelled = threading.Event()
    bar_lock = threading.Lock()
    # JAX keeps these two settings for each thread.
    is_x64 = jax.enable_x64.value
    device = jax.default_device.value

    def run(carry: Carry) -> Carry:
        reported = 0
        with jax.enable_x64(is_x64), jax.default_device(device):
            for done, latest in run_in_blocks(step, carry, num_steps, is_heavy=True):
                if is_cancelled.is_set():
                    break
                with bar_lock:
                    bar.advance((done - reported) / len(carries))
                reported = done
                carry = latest
        return to_host(carry)

    with ThreadPoolExecutor(count_cores()) as threads:
        try:
            return list(threads.map(run, carries))
        finally:
            # After Ctrl-C, each thread stops at the end of its block.
            is_cancelled.set()


def _run_steps(step: Partial, carry: Carry, start: Scalar | int, stop: Scalar | int) -> Carry:
    # A carry left in NumPy would make it a Python loop, which JAX would trace step by step.
    return xp.loop(start, stop, step, to_device(carry))


def traced_loop(step: Partial, carry: Carry, num_steps: Scalar | int) -> Carry:
    """Runs a whole loop as one program, with no bar and no way to interrupt it."""
    is_inside_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if is_inside_shard_map:
        # There a carry's type says over which devices it varies, and a step may not change that.
        # A select on a flag that depends on every input makes it vary as they do from the start.
        inputs = jax.tree.leaves((step, carry))
        never = sum(jnp.zeros_like(leaf, int, ()) for leaf in inputs) > 0
        carry = jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), carry)
    return _run_steps(step, carry, 0, num_steps)


run_traced_loop = jit(traced_loop, static_argnums=2)
