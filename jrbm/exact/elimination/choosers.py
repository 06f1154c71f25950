"""Two ways to fill in whole states, one variable at a time, in the reverse order of a sum.

When its turn comes, all that a variable still depends on has been chosen. The tables of the sum
then give its log odds in each state, and a chooser turns those into values.

A beam reorders its states at each turn. Moving whole states would take quadratic time, so only the
variables that are still to be read move, and `trace_back` puts the states together at the end.
"""

from typing import NamedTuple, Self, TypeVar

import numpy as np

from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array


class Choice(NamedTuple):
    """One variable's values in all the states.

    Attributes:
        values: A boolean for each state.
        parents: The earlier state that each one continues, or None if each continues itself.
    """

    values: Array
    parents: Array | None


def trace_back(ancestors: Array, choice: Choice) -> tuple[Array, Array]:
    """Goes back over one choice, after which the final states were at the places `ancestors`.

    Returns their places before that choice, and the value that it gave each.
    """
    assert choice.parents is not None
    return choice.parents[ancestors], choice.values[ancestors]


class Sampler(NamedTuple):
    """Draws one state for each of the `seeds`. The log odds come from sum-product tables."""

    seeds: Array

    @property
    def num_states(self) -> int:
        return len(self.seeds)

    @property
    def reorders(self) -> bool:
        """Whether its choices have parents."""
        return False

    def choose(self, variable: Array | int, log_odds: Array) -> tuple[Self, Choice]:
        # A coin depends on the seed and the variable alone, so NumPy and XLA draw alike.
        coins = random.uniform(random.fold(self.seeds, variable), 1, log_odds.dtype)[:, 0]
        # This is coins <= sigmoid(log_odds), with no division.
        return self, Choice(coins * (1 + xp.exp(-log_odds)) <= 1, None)


class Beam(NamedTuple):
    """Keeps the best partial states. The log odds come from max-product tables.

    They then tell exactly how good each partial state can still become, so the search is exact.

    Attributes:
        losses: How far each state's best completion lies below the best of all, in rising order.
            They are infinite while there are fewer states than the beam holds.
    """

    losses: Array

    @classmethod
    def empty(cls, num_states: int, dtype: np.dtype) -> Self:
        """Returns a beam that holds only the state in which nothing has been chosen."""
        losses = np.full(num_states, np.inf, dtype)
        losses[0] = 0
        return cls(losses)

    @property
    def num_states(self) -> int:
        return len(self.losses)

    @property
    def reorders(self) -> bool:
        """Whether its choices have parents."""
        return self.num_states > 1

    def choose(self, variable: Array | int, log_odds: Array) -> tuple[Self, Choice]:
        if not self.reorders:
            return self, Choice(log_odds > 0, None)
        # Each state goes on with its better value at no loss, and with the other at some.
        candidates = xp.concatenate([self.losses, self.losses + xp.abs(log_odds)])
        kept = xp.top_k(-candidates, self.num_states)
        parents = kept % self.num_states
        takes_worse = kept >= self.num_states
        values = takes_worse ^ (log_odds[parents] > 0)
        return self._replace(losses=candidates[kept]), Choice(values, parents)


Chooser = TypeVar("Chooser", Sampler, Beam)
