"""What the refusal of a wide graph tells the user to call instead.

Each remedy ends a sentence of an error. Its code is between backticks, and is whole: it runs as it
stands, with the user's arguments under their own names.
"""

_POPULATION = "ising.anneal(key, model, beta=beta)"

LOG_PARTITION = f"estimate it with `{_POPULATION}.log_z`"
LOG_PROB = (
    f"estimate it with `ising.log_prob(model, states, beta=beta, log_z={_POPULATION}.log_z.value)`"
)
MEANS = f"estimate them with `{_POPULATION}.mean()`"
COVARIANCE = f"estimate it from samples, with `np.cov({_POPULATION}.states.T)`"
ENTROPY = f"estimate it with `{_POPULATION}.entropy()`"
SAMPLE = "draw by annealing, with `ising.anneal(key, model, num_samples, beta=beta).states`"
LOWEST = "search for low states with `ising.estimate_lowest(key, model, k)`"
DEGENERACY = (
    "count those that a search finds, with "
    "`found = ising.estimate_lowest(key, model, 100).energies; np.isclose(found, found[0]).sum()`"
)
FIT = (
    'maximise the pseudo-likelihood with `ising.fit(data, edges=edges, method="pseudolikelihood")`'
)
