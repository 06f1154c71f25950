"""The plan of a sum over binary variables, as a list of contractions of two tables.

    Z = Σ over all x of Π over factors f of exp(log_factors[f][x in the scope of f])

A contraction multiplies two tables, and sums out the variables that no other table has. Each table
is used once, so the contractions form a tree for each component of the graph.

`log_factors` is one flat vector. It holds each factor's table in turn, in which the factor's first
variable is the most significant bit of an entry's number.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact.elimination.ordering import MAX_WIDTH, Order, best_order

# The number of the table that has no variable, and whose one weight is 1.
UNIT = -1
# A pass backward keeps at least so many entries, before it saves memory by computing some twice.
_LEAST_SEGMENT_SIZE = 2**24
# What it costs to start a contraction, in entries of a table.
ENTRIES_PER_CONTRACTION = 2**12
# A matrix product does so many multiply-adds in the time that it takes to move one entry.
_PRODUCTS_PER_ENTRY = 16


class Contraction(NamedTuple):
    """`result[scope] = Σ over summed of large · small`.

    Tables are known by their numbers, of which the factors have the first.

    Attributes:
        large: The operand with more variables.
        small: The other operand, or `UNIT`.
        result: The table that it makes.
        summed: The variables that it sums out.
        scope: The variables of the result. With none, this is the last contraction of a component.
    """

    large: int
    small: int
    result: int
    summed: frozenset[int]
    scope: frozenset[int]

    @property
    def work(self) -> int:
        """About the time that it takes NumPy, in entries."""
        return ENTRIES_PER_CONTRACTION + (1 << len(self.scope))


class Absorption(NamedTuple):
    """How factors of one variable are added into larger ones, which saves a contraction for each.

    Attributes:
        factors: Those that are absorbed.
        sources: Entries of those factors, by their places in `log_factors`.
        targets: For each source, an entry of a larger factor that it is added to.
    """

    factors: frozenset[int]
    sources: np.ndarray
    targets: np.ndarray


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How to sum over one graph. It is static, and equal only to itself.

    Attributes:
        scopes: The variables of each factor.
        order: The order in which they are summed out.
    """

    scopes: Sequence[tuple[int, ...]]
    order: Order

    @property
    def num_variables(self) -> int:
        return len(self.order.variables)

    @property
    def width(self) -> int:
        """The most variables in a table that summing one out leaves."""
        return self.order.width

    @property
    def terms(self) -> int:
        """The number of terms that log Z adds up."""
        return 2 * self.order.work

    @functools.cached_property
    def factor_sizes(self) -> np.ndarray:
        """The number of entries in each factor."""
        return 2 ** np.array([len(scope) for scope in self.scopes])

    @functools.cached_property
    def factor_starts(self) -> np.ndarray:
        """Where each factor begins in `log_factors`."""
        return np.cumsum(self.factor_sizes) - self.factor_sizes

    @functools.cached_property
    def entry_owners(self) -> np.ndarray:
        """The factor that each entry of `log_factors` belongs to."""
        return np.arange(len(self.scopes), dtype=np.int32).repeat(self.factor_sizes)

    def entries_of(self, factor: int) -> slice:
        """Returns a factor's place in `log_factors`."""
        start = self.factor_starts[factor]
        return slice(start, start + self.factor_sizes[factor])

    @functools.cached_property
    def turns(self) -> list[int]:
        """For each variable, how many are summed out before it."""
        return np.argsort(self.order.variables).tolist()

    @functools.cached_property
    def absorption(self) -> Absorption:
        return _absorb(self)

    @functools.cached_property
    def contractions(self) -> list[Contraction]:
        """The contractions in running order. Each sums out one variable at most."""
        return _depth_first(_eliminate_buckets(self))

    @functools.cached_property
    def slots(self) -> list[int]:
        """For each variable, a row in which a pass backward can keep it while it is read."""
        return _assign_slots(self)

    @functools.cached_property
    def merged_contractions(self) -> list[Contraction]:
        """The same sum in fewer passes over large tables, for use with matrix products."""
        return _merge(self)


def make_plan(
    num_variables: int,
    scopes: Sequence[tuple[int, ...]],
    max_width: int = MAX_WIDTH,
    groups: Sequence[range] = (),
) -> Plan:
    """Returns the plan for factors with those scopes, among which each variable must be.

    The arguments are those of `best_order`. The plan may be too wide to run: see `check_width`.
    """
    return Plan(scopes, best_order(num_variables, scopes, max_width, groups))


def is_within(plan: Plan, max_units: int) -> bool:
    """Whether a plan's width is within both the caller's limit and the library's."""
    return plan.width <= min(max_units, MAX_WIDTH)


def check_width(plan: Plan, max_units: int, subject: str, remedy: str) -> None:
    """Raises if a plan is too wide. The error starts with `subject`, and ends with `remedy`."""
    if is_within(plan, max_units):
        return
    if plan.width > MAX_WIDTH:
        reason = f"whose tables no memory holds (the limit is {MAX_WIDTH}). Use a sparser graph"
    else:
        reason = f"more than max_units={max_units}. Pass max_units={plan.width}"
    raise ValueError(f"{subject} a width of {plan.width}, {reason}, or {remedy}.")


def count_entries(contractions: Sequence[Contraction]) -> int:
    """Returns the number of entries in all their results."""
    return sum(1 << len(contraction.scope) for contraction in contractions)


def split_into_segments(contractions: Sequence[Contraction]) -> list[list[Contraction]]:
    """Cuts a sum into runs, of which a pass backward holds the tables of only one at a time.

    It also holds the tables that pass from one run to a later one. Memory is least if both take as
    much, so a run's size is the geometric mean of the largest table and of them all.
    """
    largest = 1 << max(len(contraction.scope) for contraction in contractions)
    limit = max(_LEAST_SEGMENT_SIZE, math.isqrt(largest * count_entries(contractions)))
    segments: list[list[Contraction]] = [[]]
    size = 0
    # The last run is never computed twice, so it is the one that should be full.
    for contraction in reversed(contractions):
        if size >= limit:
            segments.append([])
            size = 0
        segments[-1].append(contraction)
        size += 1 << len(contraction.scope)
    return [segment[::-1] for segment in reversed(segments)]


def _absorb(plan: Plan) -> Absorption:
    """Gives each factor of one variable to some larger factor with that variable, if any."""
    # For each variable, a larger factor, and the variable's bit in the numbers of its entries.
    homes = {}
    for factor, scope in enumerate(plan.scopes):
        if len(scope) > 1:
            for bit, variable in enumerate(reversed(scope)):
                homes[variable] = (factor, bit)
    moves = [
        (factor, *homes[scope[0]])
        for factor, scope in enumerate(plan.scopes)
        if len(scope) == 1 and scope[0] in homes
    ]
    absorbed, larger, bits = np.array(moves, int).reshape(-1, 3).T

    sizes = plan.factor_sizes[larger]
    entries = np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)
    values = (entries >> bits.repeat(sizes)) & 1
    sources = plan.factor_starts[absorbed].repeat(sizes) + values
    targets = plan.factor_starts[larger].repeat(sizes) + entries
    return Absorption(
        frozenset(absorbed.tolist()), sources.astype(np.int32), targets.astype(np.int32)
    )


def _eliminate_buckets(plan: Plan) -> list[Contraction]:
    """Bucket elimination: a table waits in the bucket of its variable that is summed out first."""
    scopes = [frozenset(scope) for scope in plan.scopes]
    buckets: list[list[int]] = [[] for _ in range(plan.num_variables)]
    contractions = []

    def put_in_bucket(table: int) -> None:
        if scopes[table]:
            buckets[min(scopes[table], key=plan.turns.__getitem__)].append(table)

    def contract(large: int, small: int, summed: frozenset[int]) -> int:
        scope = scopes[large]
        if small != UNIT:
            scope = scope | scopes[small]
            if len(scopes[small]) > len(scopes[large]):
                large, small = small, large
        result = len(scopes)
        scopes.append(scope - summed)
        contractions.append(Contraction(large, small, result, summed, scopes[result]))
        return result

    for factor in range(len(plan.scopes)):
        if factor not in plan.absorption.factors:
            put_in_bucket(factor)
    nothing: frozenset[int] = frozenset()
    for variable in plan.order.variables:
        # The small tables are multiplied first, so that the largest is read only once.
        *others, largest = sorted(buckets[variable], key=lambda table: len(scopes[table]))
        product = others[0] if others else UNIT
        for table in others[1:]:
            product = contract(table, product, nothing)
        put_in_bucket(contract(largest, product, frozenset([variable])))
    return contractions


def _depth_first(contractions: list[Contraction]) -> list[Contraction]:
    """Reorders contractions so that each subtree is done in one run, the larger of two first.

    At most log2 of a component's tables then wait at any time, in a pass forward or backward.
    """
    makers = {contraction.result: contraction for contraction in contractions}
    subtree_sizes: dict[int, int] = {}
    for large, small, result, _, _ in contractions:
        subtree_sizes[result] = 1 + subtree_sizes.get(large, 0) + subtree_sizes.get(small, 0)

    stack = [contraction for contraction in contractions if not contraction.scope]
    parents_first = []
    while stack:
        contraction = stack.pop()
        parents_first.append(contraction)
        first, second = contraction.large, contraction.small
        if subtree_sizes.get(second, 0) > subtree_sizes.get(first, 0):
            first, second = second, first
        for operand in (first, second):
            if operand in makers:
                stack.append(makers[operand])
    return parents_first[::-1]


def _assign_slots(plan: Plan) -> list[int]:
    """A variable holds its slot from the first sum that involves it until it is summed out."""
    slots = [-1] * plan.num_variables
    free: list[int] = []
    unused = itertools.count()
    for contraction in plan.contractions:
        for summed in contraction.summed:
            for variable in (summed, *contraction.scope):
                if slots[variable] < 0:
                    slots[variable] = free.pop() if free else next(unused)
            free.append(slots[summed])
    return slots


def _merge(plan: Plan) -> list[Contraction]:
    """Turns `(large · a) · b` into `large · (a · b)` wherever that is cheaper.

    On a lattice, a large table then meets a transfer matrix that sums out several variables.
    """
    scopes = {factor: frozenset(scope) for factor, scope in enumerate(plan.scopes)}
    scopes[UNIT] = frozenset()

    def cost(contraction: Contraction) -> float:
        tables = (
            scopes[contraction.large] | contraction.summed,
            scopes[contraction.small] | contraction.summed,
            contraction.scope,
        )
        products = 2 ** len(contraction.scope | contraction.summed)
        return sum(2 ** len(table) for table in tables) + products / _PRODUCTS_PER_ENTRY

    # By the numbers of their results, in running order.
    merged: dict[int, Contraction] = {}
    for second in plan.contractions:
        scopes[second.result] = second.scope
        first = merged.get(second.large)
        if first is None or 2 ** len(first.scope) < ENTRIES_PER_CONTRACTION:
            merged[second.result] = second
            continue
        summed = first.summed | second.summed
        summed_early = summed - scopes[first.large]
        inner_scope = (scopes[first.small] | scopes[second.small]) - summed_early
        inner = Contraction(first.small, second.small, first.result, summed_early, inner_scope)
        # A table with no variable is only a scale, which its own contraction reports.
        small = inner.result if inner.scope else UNIT
        outer = second._replace(large=first.large, small=small, summed=summed - summed_early)

        old_cost = cost(first) + cost(second)
        scopes[inner.result] = inner.scope
        if cost(inner) + cost(outer) < old_cost:
            del merged[first.result]
            merged[inner.result] = inner
            merged[outer.result] = outer
        else:
            scopes[first.result] = first.scope
            merged[second.result] = second
    return list(merged.values())
