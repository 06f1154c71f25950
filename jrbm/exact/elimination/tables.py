"""Tables in NumPy, each of its own shape, and how two are lined up for a contraction."""

from typing import NamedTuple

import numpy as np

from jrbm.exact.elimination.plan import Contraction

# What each bit of an entry's number is worth, the most significant first.
_PLACE_VALUES = 1 << np.arange(62, -1, -1)


class Table(NamedTuple):
    """A number for each state of some binary variables, in each of several models.

    Attributes:
        variables: From the most significant bit of an entry's number to the least.
        values: Its first axis is the models, and the others together are the entries.
    """

    variables: tuple[int, ...]
    values: np.ndarray

    def in_order(self, variables: tuple[int, ...]) -> np.ndarray:
        """Returns the values with an axis for each of `variables`, in that order.

        It repeats itself along a variable that it lacks, and is summed over one that is not given.
        """
        if variables == self.variables:
            return self.values
        num_models = len(self.values)
        values = self.values.reshape(num_models, *[2] * len(self.variables))
        present = self.variables
        if len(variables) < len(present):
            extra = [axis for axis, variable in enumerate(present, 1) if variable not in variables]
            values = values.sum(tuple(extra))
            present = tuple(variable for variable in present if variable in variables)
        elif len(variables) > len(present):
            missing = tuple(variable for variable in variables if variable not in present)
            values = values[:, None].repeat(2 ** len(missing), axis=1)
            values = values.reshape(num_models, *[2] * len(variables))
            present = missing + present
        return values.transpose(0, *[present.index(variable) + 1 for variable in variables])


class Operands(NamedTuple):
    """The two tables of a contraction, with the four axes that `arithmetic.py` describes.

    Attributes:
        large: Its variables are the shared ones, the summed ones and its own.
        small: Likewise.
        result_variables: The shared ones, the small table's own, and the large table's own.
    """

    large: Table
    small: Table
    result_variables: tuple[int, ...]

    @property
    def result_shape(self) -> tuple[int, ...]:
        num_models, shared, _, own_of_large = self.large.values.shape
        return num_models, shared, self.small.values.shape[-1], own_of_large

    def entries_for(self, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns both tables' entries for the first model, shaped `(states, summed)`.

        `known` holds the values of the result's variables, shaped `(variables, states)`.
        """
        place_values = _PLACE_VALUES[len(_PLACE_VALUES) - len(self.result_variables) :]
        numbers = place_values @ known
        _, shared, of_small, of_large = np.unravel_index(numbers, self.result_shape)
        return self.large.values[0, shared, :, of_large], self.small.values[0, shared, :, of_small]


def line_up(large: Table, small: Table, contraction: Contraction) -> Operands:
    """Groups the variables of a contraction's two tables by their part in it.

    Within each group they keep the large table's order, which moves as little of it as possible.
    """
    shared: tuple[int, ...] = ()
    summed: tuple[int, ...] = ()
    only_large: tuple[int, ...] = ()
    only_small: tuple[int, ...] = ()
    for variable in large.variables:
        if variable in contraction.summed:
            summed += (variable,)
        elif variable in small.variables:
            shared += (variable,)
        else:
            only_large += (variable,)
    for variable in small.variables:
        if variable not in large.variables:
            only_small += (variable,)

    def grouped(table: Table, own: tuple[int, ...]) -> Table:
        variables = shared + summed + own
        shape = (-1, 1 << len(shared), 1 << len(summed), 1 << len(own))
        return Table(variables, table.in_order(variables).reshape(shape))

    return Operands(
        large=grouped(large, only_large),
        small=grouped(small, only_small),
        result_variables=shared + only_small + only_large,
    )
