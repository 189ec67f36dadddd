"""Frees each register at its last use, by adding kills to a function's bytecode."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from engine.vm import instructions as ins
from engine.vm.analysis.liveness import Liveness


def release(
    instructions: Sequence[ins.Instruction], kept: Collection[int]
) -> list[ins.Instruction]:
    """`kept` are registers that hold nothing worth freeing."""
    successors = [instruction.successors(n) for n, instruction in enumerate(instructions)]
    reads = [instruction.reads for instruction in instructions]
    liveness = Liveness(reads, [instruction.outs for instruction in instructions], successors)
    changed = list(instructions)
    before: dict[int, set[int]] = defaultdict(set)
    after: dict[int, set[int]] = {}
    for position, live in liveness.after_each():
        instruction = instructions[position]
        dead = {r for r in (*instruction.reads, *instruction.outs) if r not in live}
        if isinstance(instruction, ins.Call | ins.Own | ins.Builtin):
            dying = dead.intersection(instruction.args)
            changed[position] = replace(instruction, dying=tuple(sorted(dying)))
            dead -= dying
        if isinstance(instruction, ins.Branch | ins.Switch):
            for target in successors[position]:
                before[target] |= (live | dead) - liveness.on_entry[target]
        elif not isinstance(instruction, ins.Final):
            after[position] = dead

    released: list[ins.Instruction] = []
    positions = []

    def kill(registers: Collection[int], following: int) -> None:
        # A frame that is about to end frees everything anyway.
        worthwhile = tuple(sorted(register for register in registers if register not in kept))
        if worthwhile and not isinstance(instructions[following], ins.Final):
            released.append(ins.Kill((), (), worthwhile))

    for position, instruction in enumerate(changed):
        positions.append(len(released))
        kill(before.get(position, ()), position)
        released.append(instruction)
        kill(after.get(position, ()), position + 1)
    return [_retarget(instruction, positions) for instruction in released]


def _retarget(instruction: ins.Instruction, positions: Sequence[int]) -> ins.Instruction:
    if isinstance(instruction, ins.Jump | ins.Branch):
        return replace(instruction, target=positions[instruction.target])
    if isinstance(instruction, ins.Switch):
        return replace(instruction, targets=tuple(positions[n] for n in instruction.targets))
    return instruction
