"""Whether a trained model has lost one of the data's modes, or put its mass in one of its own.

Two sets of chains start from the same rows. Plain ones stay in their rows' modes, and so keep the
data's proportions. The others can jump, and take the model's. Where sweeps cross between all modes,
or no jump is taken, the two agree and nothing is reported.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jrbm._base import jit_light, loop, random, sigmoid
from jrbm._model import RBM, Data, hidden_input, tempered
from jrbm._train.jumps import jump
from jrbm._train.pcd import scout_starts
from jrbm._train.state import FitState

# A shorter run has had no time to make modes, and would spend as long on looking for them.
LEAST_STEPS = 200
_NUM_CHAINS, _NUM_SCOUTS, _NUM_ANCHORS, _NUM_SWEEPS = 200, 32, 64, 40
# A mode is lost if it holds this share of the data, and the model gives it a tenth of that. With
# less, chance among the chains would sometimes say the same.
_LEAST_SHARE, _LOSS = 0.12, 10


@jit_light
def has_collapsed(params: RBM, state: FitState, data: Data) -> jax.Array:
    seed = random.fold(state.seed, -2)
    rows = data.take_filled(params.layer, data.pick(seed, _NUM_CHAINS), state.visible_offset)
    scouts = scout_starts(random.fold(seed, 0), params, rows[:_NUM_SCOUTS])
    start = jnp.concatenate([rows, scouts, rows])
    all_seeds, first = random.spawn(random.fold(seed, 1), len(start)), _NUM_CHAINS + _NUM_SCOUTS

    def revise(seeds: jax.Array, anchors: jax.Array, *states: jax.Array) -> Any:
        moved = jump(seeds[first:], params, anchors, *(x[first:] for x in states))
        return tuple(x.at[first:].set(new) for x, new in zip(states, moved, strict=True))

    def advance(turn: jax.Array, v: jax.Array) -> jax.Array:
        # The scouts, and plain chains in turn, mark the modes.
        plain = (turn * _NUM_ANCHORS + jnp.arange(_NUM_ANCHORS)) % _NUM_CHAINS
        anchors = hidden_input(params, jnp.concatenate([v[plain], v[_NUM_CHAINS:first]]))
        seeds = random.fold(all_seeds, turn)
        return tempered.sweep(seeds, params, v, revise=partial(revise, seeds, anchors)).visible

    on = sigmoid(hidden_input(params, loop(0, _NUM_SWEEPS, advance, start)))
    # A mode shows as a hidden unit that is on, or off, in it alone.
    sides = jnp.hstack([on, 1 - on])
    in_data, in_model = sides[:_NUM_CHAINS].mean(0), sides[first:].mean(0)
    return ((in_data > _LEAST_SHARE) & (in_model < in_data / _LOSS)).any()
