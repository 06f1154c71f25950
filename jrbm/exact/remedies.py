"""What a refusal of an exact question tells the user to call instead.

Each remedy ends a sentence of an error. Its code is between backticks, and is whole: it runs as it
stands, with the user's arguments under their own names.
"""

from jrbm.exact.options import LayerName
from jrbm.runtime.arrays import ArrayLike

_ESTIMATE_IT = "estimate it with"
LOG_PARTITION = f"{_ESTIMATE_IT} `jrbm.estimate_log_partition(key, params)`"
FREE_ENERGY = (
    f"{_ESTIMATE_IT} "
    "`-jrbm.estimate_log_marginal(key, params, v, observed=observed, log_z=0).value`"
)


def _population(v: ArrayLike | None = None, params: str = "params") -> str:
    evidence = "" if v is None else ", v=v, observed=observed"
    return f"jrbm.anneal(key, {params}{evidence})"


def _with_hidden(expression: str, v: ArrayLike | None = None, params: str = "params") -> str:
    """Returns a remedy that needs joint samples `x` and `h`."""
    return (
        f"estimate it from samples, with `population = {_population(v, params)}; "
        f"x = population.states; h = jrbm.sample_hidden(other_key, {params}, x); {expression}`"
    )


def log_marginal(observed: ArrayLike | None, given: ArrayLike | None) -> str:
    masks = {"observed": observed, "given": given}
    options = "".join(f", {name}={name}" for name, mask in masks.items() if mask is not None)
    return f"{_ESTIMATE_IT} `jrbm.estimate_log_marginal(key, params, v{options})`"


def sample(v: ArrayLike | None) -> str:
    return f"draw by annealing, with `{_population(v, 'params, num_samples')}.states`"


def impute(v: ArrayLike) -> str:
    return f"{_ESTIMATE_IT} `{_population(v)}.mean(params.layer.features)`"


def hidden_mean(v: ArrayLike) -> str:
    return f"{_ESTIMATE_IT} `{_population(v)}.mean(lambda x: jrbm.hidden_mean(params, x))`"


def moments(v: ArrayLike | None) -> str:
    of_state = "jrbm.moments(params, v=x, observed=True)"
    return f"estimate them with `{_population(v)}.mean(lambda x: {of_state})`"


def covariance(v: ArrayLike | None) -> str:
    return (
        f"estimate it from samples, with `x = params.layer.features({_population(v)}.states); "
        "x -= x.mean(0)[None]; jnp.einsum('n...i,n...j->...ij', x, x) / len(x)`"
    )


def expectation(v: ArrayLike | None, layer: LayerName | None) -> str:
    if layer == "visible":
        return f"{_ESTIMATE_IT} `{_population(v)}.mean(fn)`"
    return _with_hidden("jnp.apply_along_axis(fn, -1, h).mean(0)", v)


def entropy(v: ArrayLike | None, layer: LayerName | None) -> str:
    of_visible = f"`{_population(v)}.entropy()`"
    if layer == "visible":
        return f"{_ESTIMATE_IT} {of_visible}"
    if layer == "hidden":
        surprisal = "jrbm.free_energy(jrbm.transpose(params), h)"
        if v is None:
            return _with_hidden(f"population.log_z.value + {surprisal}.mean(0)")
        return f"estimate that of the holes with {of_visible}"
    joint = _with_hidden("population.log_z.value + jrbm.energy(params, x, h).mean(0)", v)
    return f"{joint}. That of the visible layer alone, with an error bar, is {of_visible}"


def kl_divergence(layer: LayerName | None) -> str:
    if layer is None:
        gap = "jrbm.energy(q, x, h) - jrbm.energy(p, x, h)"
    elif layer == "visible":
        gap = "jrbm.free_energy(q, x) - jrbm.free_energy(p, x)"
    else:
        gap = "jrbm.free_energy(jrbm.transpose(q), h) - jrbm.free_energy(jrbm.transpose(p), h)"
    log_ratio = "jrbm.estimate_log_partition(key, q).log_z - population.log_z.value"
    return _with_hidden(f"({gap}).mean() + {log_ratio}", params="p")


def most_probable(v: ArrayLike | None) -> str:
    return (
        f"keep the likeliest of some samples, with `population = {_population(v)}; "
        "best = population.log_probs.argmax(0); "
        "jnp.take_along_axis(population.states, best[None, ..., None], 0)[0]`"
    )
