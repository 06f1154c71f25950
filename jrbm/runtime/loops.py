"""Long loops, run in short blocks so that they show progress and stop on Ctrl-C.

One long XLA call cannot be interrupted, and a callback inside it miscounts under `grad` and
sharding. So an untraced loop is a Python loop over short compiled calls. A traced one is a single
`fori_loop`. Both take the same steps, and give the same result.
"""

import sys
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.arrays import to_host
from jrbm.runtime.compiling import for_many_calls, is_traced, jit, to_device

Carry = TypeVar("Carry")

_BLOCK_SECONDS = 0.2
_QUIET_SECONDS = 2.0
# Hosts must launch the same calls, so they cannot each size blocks by their own clock.
_STEPS_PER_BLOCK_ACROSS_HOSTS = 16


class Progress:
    """A bar over `total` steps. With `show=None` it appears late, and only for a person."""

    def __init__(self, description: str, total: int, show: bool | None) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = None
        self.weight = 1.0  # what a step counts for, in work whose steps differ
        if (show or (show is None and watched)) and not is_traced():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=description,
                total=total,
                delay=0 if show else _QUIET_SECONDS,
                leave=bool(show),
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            )

    def advance(self, steps: int) -> None:
        if self._bar is not None:
            self._bar.update(min(steps * self.weight, (self._bar.total or 0) - self._bar.n))

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(max(done - self._bar.n, 0))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _block(step: Partial, carry: Carry, start: Any, stop: Any) -> Carry:
    return xp.loop(start, stop, step, to_device(carry))


_jitted_blocks = [jit(_block, is_heavy=is_heavy) for is_heavy in (False, True)]


def _whole(step: Partial, carry: Carry, num_steps: int) -> Carry:
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside a caller's `shard_map`, a carry must vary from the start as its inputs do.
        never = sum(jnp.zeros_like(leaf, int, ()) for leaf in jax.tree.leaves((step, carry))) > 0
        carry = jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), carry)
    return _block(step, carry, 0, num_steps)


run_traced_loop = jit(_whole, static_argnums=2)


def run_in_blocks(
    step: Partial,
    carry: Carry,
    num_steps: int,
    *,
    done: int = 0,
    pause_every: int | None = None,
    is_heavy: bool = False,
) -> Iterator[tuple[int, Carry]]:
    """Runs an untraced loop, and yields the steps done and the carry after each block.

    A block also ends at each multiple of `pause_every`.
    """
    step = for_many_calls(step)
    local = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(carry))
    size = 1 if local else _STEPS_PER_BLOCK_ACROSS_HOSTS
    while done < num_steps:
        stop = min(done + size, num_steps)
        if pause_every:
            stop = min(stop, (done // pause_every + 1) * pause_every)
        started = time.perf_counter()
        carry = jax.block_until_ready(_jitted_blocks[is_heavy](step, carry, done, stop))
        if local:
            rate = (stop - done) / max(time.perf_counter() - started, 1e-6)
            size = max(1, int(rate * _BLOCK_SECONDS))
        done = stop
        yield done, carry


def run_loop(
    step: Partial,
    carry: Carry,
    num_steps: int,
    bar: Progress,
    on_host: bool = False,
    is_heavy: bool = False,
) -> Carry:
    """Applies `carry = step(index, carry)` for each index, and moves `bar` along.

    `step` is a `Partial` of a module-level function, so that its arrays are arguments of the
    compiled loop, and new values compile nothing. If it is written with `xp`, it may run `on_host`.
    A carry that comes from the host goes back there. `is_heavy` is as in `jit`.
    """
    if on_host and xp.is_host(step, carry):
        with np.errstate(all="ignore"):
            carry = xp.loop(0, num_steps, step, carry)
        bar.advance(num_steps)
        return carry
    if is_traced(step, carry):
        return run_traced_loop(step, carry, num_steps)
    reported, last = 0, carry
    for done, last in run_in_blocks(step, carry, num_steps, is_heavy=is_heavy):  # noqa: B007
        bar.advance(done - reported)
        reported = done
    return to_host(last) if xp.is_host(carry) else last
