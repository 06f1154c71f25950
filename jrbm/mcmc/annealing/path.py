"""What the annealer needs of a model: a path of distributions that leads to it.

At the inverse temperature β = 0 the path is at its *base*, which is easy to draw from, and at β = 1
it is at the model. In between, a state `x` has some weight `p*_β(x)`. Its sum over all states is 1
at the base, and Z at the model.
"""

from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from jrbm.runtime.arrays import Array

# All that a path keeps for its chains between two steps, as any pytree of arrays.
State: TypeAlias = Any


class Step(NamedTuple):
    """One step of some chains.

    Attributes:
        number: Its number within the run.
        seeds: Each chain's seed for this step, shaped `(chains, 2)`.
        before: Each chain's β before the step, shaped `(chains,)`.
        after: Each chain's β after it.
    """

    number: Array
    seeds: Array
    before: Array
    after: Array


class Path(Protocol):
    """A path of distributions. It is a pytree, and its methods are written with `xp`.

    Attributes:
        chain_axis: The axis of each array of its `State` along which the chains lie. Only chains
            on axis 0 can be shared among devices.
    """

    chain_axis: ClassVar[int]

    def start(self, seeds: Array, states: Array, is_from_base: Array) -> State:
        """Starts a chain near each row of `states`, or at a draw from the base where flagged."""

    def move(self, step: Step, state: State) -> tuple[State, Array]:
        """Changes each chain's β, and then moves it in a way that keeps the new distribution.

        It also returns what each chain gains in log weight: `log p*_after(x) - log p*_before(x)`.
        """

    def states(self, state: State) -> Array:
        """Returns a row for each chain, such as `start` takes."""

    def terms_per_move(self, num_chains: int) -> float:
        """Returns the work of a move of so many chains, as `suits_host` counts it."""
