"""Moves between modes that Gibbs sweeps cannot cross.

If a model fits its data, the hidden states that rows of data lead to are about as frequent as the
model's own. So they make good proposals, in every mode that the data has, and Metropolis and
Hastings' rule gives each mode the model's own share of the chains.
"""

import jax
import jax.numpy as jnp

from jrbm._base import dot, random, softplus
from jrbm._layers import BINARY
from jrbm._model import RBM, visible_input

# Half of the proposals have their logits shrunk by this, to cover the states between the rows.
_LOOSENING = 0.5


def jump(
    seeds: jax.Array, params: RBM, anchors: jax.Array, h: jax.Array, inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A step for `sweep` to revise `h` with. `anchors` are hidden inputs, of no chain in `h`."""
    logits = jnp.concatenate([anchors, _LOOSENING * anchors])
    chosen = random.integers(random.fold(seeds, 2), len(logits))
    proposed = BINARY.draw(random.fold(seeds, 3), logits[chosen])
    moved, both = visible_input(params, proposed), jnp.stack([h, proposed])
    log_q = jax.nn.logsumexp(dot(both, logits.T) - softplus(logits).sum(1)[None, None], axis=2)
    gain = params.layer.normaliser_change(inputs, moved).sum(1)
    gain += dot(proposed - h, params.hidden_bias) + log_q[0] - log_q[1]
    taken = jnp.log(random.uniform(random.fold(seeds, 4), 1, h.dtype)) < gain[:, None]
    return jnp.where(taken, proposed, h), jnp.where(taken, moved, inputs)
