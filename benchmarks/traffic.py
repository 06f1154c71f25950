"""Counts the kernels of a compiled program, and the bytes that they move, from its optimised HLO.

Each kernel is taken to read each of its operands once, or the part of one that it slices out, and
to write each result once. Caches are ignored. A loop counts as often as it runs, or once if that
depends on the data. A conditional counts as its costliest branch.
"""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
# These only name, or rearrange, buffers that exist already.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice", "gather"}


class Traffic(NamedTuple):
    """What one run of a program costs.

    Attributes:
        launches: The kernels that it launches.
        read: The bytes that they read.
        written: The bytes that they write.
        open_loops: The loops whose length depends on the data, each of which was counted once.
    """

    launches: int = 0
    read: int = 0
    written: int = 0
    open_loops: int = 0

    @property
    def moved(self):
        return self.read + self.written

    def times(self, count):
        return Traffic(
            count * self.launches, count * self.read, count * self.written, self.open_loops
        )


class _Instruction(NamedTuple):
    name: str
    num_bytes: int
    opcode: str
    operands: list[str]
    attributes: str

    def callees(self, *keys):
        """Returns the names of the computations that the attributes with those keys list."""
        values = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(" ".join(values))


def traffic_of(hlo):
    """Returns the `Traffic` of a program, given the text of its optimised HLO."""
    computations = {}
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        instructions = map(_parse, _INSTRUCTION.findall(body))
        computations["ENTRY" if is_entry else name] = {x.name: x for x in instructions}
    return _of_computation(computations, "ENTRY")


def _parse(fields):
    name, shape, opcode, operands, attributes = fields
    if opcode == "custom-call":
        # The library's workspace is a last result that is seldom touched.
        shape = re.sub(r"s8\[\d+\]\S*\)$", "", shape)
    num_bytes = 0
    for bits, sides in _ARRAY.findall(shape):
        num_entries = math.prod(int(side) for side in sides.split(",") if side)
        num_bytes += num_entries * int(bits or 8) // 8
    return _Instruction(name, num_bytes, opcode, _NAME.findall(operands) or [operands], attributes)


def _total(parts):
    return Traffic(*map(sum, zip(*parts, strict=True)))


def _of_computation(computations, name):
    scope = computations[name]
    return _total(_of_instruction(computations, scope, x) for x in scope.values())


def _of_instruction(computations, scope, instruction):
    def of_callees(*keys):
        return [_of_computation(computations, name) for name in instruction.callees(*keys)]

    if instruction.opcode in _FREE or instruction.opcode.endswith("-done"):
        return Traffic()
    if instruction.opcode == "call":
        return _total(of_callees("to_apply"))
    if instruction.opcode == "conditional":
        branches = of_callees("branch_computations", "true_computation", "false_computation")
        return max(branches, key=lambda branch: branch.moved)
    if instruction.opcode == "while":
        turn = _total(of_callees("condition", "body"))
        count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
        return turn.times(int(count[1])) if count else _total([turn, Traffic(open_loops=1)])
    if instruction.opcode in ("fusion", "fusion-start"):
        (name,) = instruction.callees("calls")
        return _of_fusion(computations[name])
    read = sum(scope[name].num_bytes for name in instruction.operands if name in scope)
    return Traffic(1, read, instruction.num_bytes)


def _of_fusion(scope):
    instructions = list(scope.values())
    read = sum(_bytes_read(instructions, x) for x in instructions if x.opcode == "parameter")
    return Traffic(1, read, _bytes_written(scope, instructions[-1]))


def _bytes_read(instructions, array):
    """Returns how much of an array the instructions of a fusion read."""
    num_bytes = 0
    for user in instructions:
        if array.name not in user.operands:
            continue
        is_first_operand = user.operands[0] == array.name
        if user.opcode == "bitcast" and user is not instructions[-1]:
            num_bytes += _bytes_read(instructions, user)
        elif user.opcode in _SLICES and is_first_operand:
            num_bytes += user.num_bytes
        elif not (user.opcode == "dynamic-update-slice" and is_first_operand):
            return array.num_bytes
    return min(num_bytes, array.num_bytes)


def _bytes_written(scope, result):
    """Returns the size of a fusion's result, or of the part of it that is updated in place."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(scope, scope[name]) for name in result.operands)
    if result.opcode == "dynamic-update-slice":
        return scope[result.operands[1]].num_bytes
    return result.num_bytes
