"""Whether a trained model has lost one of the data's modes, or put its mass in one of its own.

Two sets of chains start from the same rows. Plain ones stay in their rows' modes, and so keep the
data's proportions. The others can jump, and take the model's. Where sweeps cross between all modes,
or no jump is taken, the two agree and nothing is reported.
"""

from functools import partial

import numpy as np
from jax.tree_util import Partial

from jrbm._base import Array, Progress, host_or_jit, random, run, suits_host, xp
from jrbm._model import RBM, Data, hidden_input, hidden_means, tempered, terms_per_row
from jrbm._train.pcd import jump, scout_starts
from jrbm._train.state import FitState

# A shorter run has had no time to make modes, and would spend as long on looking for them.
LEAST_STEPS = 200
_NUM_CHAINS, _NUM_SCOUTS, _NUM_ANCHORS, _NUM_SWEEPS = 200, 32, 64, 40
# A mode is lost if it holds this share of the data, and the model gives it a tenth of that. With
# less, chance among the chains would sometimes say the same.
_LEAST_SHARE, _LOSS = 0.12, 10


def _advance(params: RBM, seeds: Array, turn: Array, v: Array) -> Array:
    # The scouts, and plain chains in turn, mark the modes.
    first = _NUM_CHAINS + _NUM_SCOUTS
    plain = (turn * _NUM_ANCHORS + np.arange(_NUM_ANCHORS, dtype=np.int32)) % _NUM_CHAINS
    anchors = hidden_input(params, xp.concatenate([v[plain], v[_NUM_CHAINS:first]]))
    seeds = random.fold(seeds, turn)
    return tempered.sweep(
        seeds, params, v, revise=partial(jump, params, anchors, first, len(v), seeds)
    ).visible


@host_or_jit
def has_collapsed(params: RBM, state: FitState, data: Data) -> Array:
    seed = random.fold(state.seed, -2)
    rows = data.draw(seed, _NUM_CHAINS, params.layer, state.visible_offset)
    start = xp.concatenate(
        [rows, scout_starts(random.fold(seed, 0), params, rows[:_NUM_SCOUTS]), rows]
    )
    step = Partial(_advance, params, random.spawn(random.fold(seed, 1), len(start)))
    on_host = suits_host(3 * len(start) * terms_per_row(params), _NUM_SWEEPS, 8)
    on = hidden_means(params, run(step, start, _NUM_SWEEPS, Progress("", 0, False), on_host))
    # A mode shows as a hidden unit that is on, or off, in it alone.
    sides = xp.hstack([on, 1 - on])
    in_data, in_model = sides[:_NUM_CHAINS].mean(0), sides[-_NUM_CHAINS:].mean(0)
    return ((in_data > _LEAST_SHARE) & (in_model < in_data / _LOSS)).any()
