"""The order in which to sum out the variables of a graph.

Summing out a variable leaves a table over its remaining neighbours, and so makes those neighbours
of each other. The *width* of an order is the most variables in such a table, and its *work* is the
number of entries in them all. The best order is NP-hard to find, so a few are tried: sweeps suit
lattices, and greedy orders suit trees and irregular graphs.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

# For each variable, those that share a factor with it.
Neighbours: TypeAlias = list[set[int]]

# A wider table would take 8 GB, and its entries could not be numbered in int32.
MAX_WIDTH = 29
# A greedy order is given up at this width. It is past the limit, so that a near miss is reported.
_HOPELESS_WIDTH = 40
# A greedy search spends about as long on a variable as a sum does on this many entries.
_ENTRIES_PER_GREEDY_STEP = 2**15
_MOST_ATTEMPTS = 8
# A graph that seems too wide gets about a second of them.
_MOST_STEPS_BEFORE_REFUSAL = 2**12


class Order(NamedTuple):
    """The `variables`, first to be summed out first, with the `width` and `work` of that."""

    variables: list[int]
    width: int
    work: int

    def cost(self, max_width: int) -> tuple[int, int]:
        """Returns what orders are compared by: any excess of width, and then the work."""
        return max(0, self.width - max_width), self.work


def best_order(
    num_variables: int,
    scopes: Iterable[Sequence[int]],
    max_width: int = MAX_WIDTH,
    groups: Sequence[range] = (),
) -> Order:
    """Returns the order with the least work among those tried.

    Args:
        num_variables: The variables are numbered from 0.
        scopes: The variables of each factor.
        max_width: A wider order is taken only if all are, and then the narrowest.
        groups: Sets of variables that may be worth summing out before all others, such as one side
            of a bipartite graph.
    """
    neighbours: Neighbours = [set() for _ in range(num_variables)]
    for scope in scopes:
        for first, second in itertools.combinations(scope, 2):
            neighbours[first].add(second)
            neighbours[second].add(first)

    best = _measure(neighbours, list(range(num_variables)))
    if best.width <= 1:
        return best
    for variables in _sweeps(neighbours, groups):
        best = min(best, _measure(neighbours, variables), key=lambda order: order.cost(max_width))

    ranks = list(range(num_variables))
    best = _greedy_if_better(best, neighbours, _degree, ranks, max_width)
    # Much depends on how ties are broken, so a long sum repays a few tries of least fill.
    shuffler = random.Random(0)
    for attempt in range(_MOST_ATTEMPTS):
        if not _repays_least_fill(best, attempt):
            break
        best = _greedy_if_better(best, neighbours, _fill, ranks, max_width)
        shuffler.shuffle(ranks)
    return best


def _repays_least_fill(best: Order, attempt: int) -> bool:
    """Whether to make that attempt, counted from 0. Each must promise twice what the last did."""
    num_steps = 2**attempt * len(best.variables)
    if best.width > MAX_WIDTH:
        return best.width <= _HOPELESS_WIDTH and num_steps <= _MOST_STEPS_BEFORE_REFUSAL
    if attempt == 0:
        return best.width > 1
    return best.work >= num_steps * _ENTRIES_PER_GREEDY_STEP


def _measure(neighbours: Neighbours, variables: list[int]) -> Order:
    """Returns an order with its width and work. It is quick even where they are huge."""
    turns = [0] * len(variables)
    for turn, variable in enumerate(variables):
        turns[variable] = turn
    # A table is a set of bits, in which bit `i` stands for the variable that goes `i` turns later.
    # It waits for the turn of its first variable, and is then merged into that one's table.
    waiting: dict[int, int] = {}
    width = 0
    work = 0
    for turn, variable in enumerate(variables):
        table = waiting.pop(turn, 0)
        for other in neighbours[variable]:
            if turns[other] > turn:
                table |= 1 << (turns[other] - turn)
        size = table.bit_count()
        width = max(width, size)
        work += 1 << size
        if table:
            delay = (table & -table).bit_length() - 1
            waiting[turn + delay] = waiting.get(turn + delay, 0) | ((table >> delay) - 1)
    return Order(variables, width, work)


def _sweeps(neighbours: Neighbours, groups: Sequence[range]) -> Iterator[list[int]]:
    """Yields orders that pass over the graph as a front, with and without each group first."""
    sweep = _reverse_cuthill_mckee(neighbours)
    yield sweep
    for group in groups:
        for variables in (range(len(neighbours)), sweep):
            yield [*group, *(variable for variable in variables if variable not in group)]


def _reverse_cuthill_mckee(neighbours: Neighbours) -> list[int]:
    """Returns a breadth-first order of each component, reversed, which ends at a far corner."""
    variables: list[int] = []
    visited: set[int] = set()
    for start in range(len(neighbours)):
        if start not in visited:
            corner = _breadth_first(neighbours, start)[-1]
            component = _breadth_first(neighbours, corner)
            variables += reversed(component)
            visited.update(component)
    return variables


def _breadth_first(neighbours: Neighbours, start: int) -> list[int]:
    """Returns the component of `start`. Among siblings, those with fewer neighbours come first."""
    queue = [start]
    visited = {start}
    for variable in queue:
        new = neighbours[variable] - visited
        queue += sorted(new, key=lambda other: (len(neighbours[other]), other))
        visited |= new
    return queue


def _degree(neighbours: Neighbours, variable: int) -> int:
    return len(neighbours[variable])


def _fill(neighbours: Neighbours, variable: int) -> int:
    """Returns the number of edges that summing out a variable would add."""
    near = neighbours[variable]
    linked = sum([len(near & neighbours[other]) for other in near])
    return (len(near) * (len(near) - 1) - linked) // 2


def _greedy_if_better(
    best: Order,
    graph: Neighbours,
    score: Callable[[Neighbours, int], int],
    ranks: list[int],
    max_width: int,
) -> Order:
    """Always sums out the variable of least `score`, and returns that order if it beats `best`.

    Ties go to the lowest of `ranks`.
    """
    neighbours = [set(near) for near in graph]
    scores: dict[int, int] = {}
    heap: list[tuple[int, int, int]] = []

    def rescore(variable: int) -> None:
        if len(neighbours[variable]) > _HOPELESS_WIDTH:
            scores.pop(variable, None)
            return
        scores[variable] = score(neighbours, variable)
        heapq.heappush(heap, (scores[variable], ranks[variable], variable))

    for variable in range(len(neighbours)):
        rescore(variable)

    variables = []
    width = 0
    work = 0
    while heap:
        old_score, _, variable = heapq.heappop(heap)
        if scores.get(variable) != old_score:
            continue
        del scores[variable]
        variables.append(variable)
        width = max(width, len(neighbours[variable]))
        work += 1 << len(neighbours[variable])
        if Order(variables, width, work).cost(max_width) >= best.cost(max_width):
            return best
        for changed in _sum_out(neighbours, variable):
            rescore(changed)
    return Order(variables, width, work) if len(variables) == len(graph) else best


def _sum_out(neighbours: Neighbours, variable: int) -> set[int]:
    """Removes a variable and links its neighbours. Returns those whose score may have changed."""
    near = neighbours[variable]
    changed = set(near)
    for first in near:
        neighbours[first].remove(variable)
    for first in near:
        for second in near - neighbours[first] - {first}:
            changed |= neighbours[first] & neighbours[second]
            neighbours[first].add(second)
            neighbours[second].add(first)
    return changed
