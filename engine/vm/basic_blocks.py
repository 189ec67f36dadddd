"""Cuts a function's bytecode into basic blocks of closures, with or without hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from devices.kernel.evaluate import Formula
from engine.vm import instructions as ins
from engine.vm.code import FunctionCode
from engine.vm.frames import Frame, Step, reader
from engine.vm.handlers import LoadedCode, translate
from engine.vm.hooks import Event
from engine.vm.sizes import SizeTable

_ENDINGS = (ins.Jump, ins.Branch, ins.Switch, ins.Call, ins.Final)


@dataclass(slots=True, eq=False)
class BasicBlock:
    """Steps, and the instruction that ends them, with a reader of its arguments."""

    steps: tuple[Step, ...]
    end: Any
    read: Callable[[Frame], Sequence[Any]]
    successors: tuple[BasicBlock, ...] = ()


@dataclass(frozen=True, slots=True)
class Routine:
    """A function that is ready to run. `spare` fills its registers after the arguments.

    `inner_entry` is for arguments that were checked already.
    """

    code: FunctionCode
    entry: BasicBlock
    inner_entry: BasicBlock
    arity: int
    spare: tuple[SizeTable | None, ...]
    borrowed: tuple[int, ...]  # the results that are not fresh


def prepare(function: FunctionCode, loaded: LoadedCode, hooked: bool) -> Routine:
    instructions = function.instructions
    ends = {n: i.successors(n) for n, i in enumerate(instructions) if isinstance(i, _ENDINGS)}
    starts = {0, *(target for targets in ends.values() for target in targets)}
    blocks, following = {}, {}
    for start in starts:
        steps, position = [], start
        while position not in ends and (position == start or position not in starts):
            step = translate(instructions[position], loaded)
            steps.append(_with_hooks(step, instructions[position], loaded) if hooked else step)
            position += 1
        falls_through = position != start and position in starts
        end = ins.Jump((), (), position) if falls_through else instructions[position]
        blocks[start] = BasicBlock(tuple(steps), end, reader(end.args))
        following[start] = end.successors(position)
    for start, block in blocks.items():
        block.successors = tuple(blocks[target] for target in following[start])
    arity = len(function.param_names)
    borrowed = tuple(n for n, fresh in enumerate(function.fresh) if not fresh)
    # The first instruction gives the table of sizes, which is empty where it may be skipped.
    first = instructions[0].outs
    spare = tuple(SizeTable({}) if r in first else None for r in range(arity, function.registers))
    inner_entry = replace(blocks[0], steps=blocks[0].steps[1:])
    return Routine(function, blocks[0], inner_entry, arity, spare, borrowed)


def _with_hooks(step: Step, instruction: ins.Instruction, loaded: LoadedCode) -> Step:
    describe = _describer(instruction, loaded)
    if describe is None:
        return step
    results = reader(instruction.outs)

    def hooked(frame: Frame) -> None:
        hooks, event = frame[-1].hooks, describe(frame)
        loaded.transfer.finish([])
        if hooks.before:
            hooks.before(event)
        step(frame)
        loaded.transfer.finish([])
        if hooks.after:
            hooks.after(replace(event, outputs=event.outputs or tuple(results(frame))))

    return hooked


def _describer(instruction: ins.Instruction, loaded: LoadedCode) -> Callable[[Frame], Event] | None:
    names = [context.device.name for context in loaded.transfer.contexts]
    read = reader(instruction.args)
    match instruction:
        case ins.DeviceCopy(device=device):
            return lambda frame: Event("transfer", (), names[device], tuple(read(frame)), ())
        case ins.CallHost(site=site) | ins.Interpret(site=site) | ins.Builtin(site=site):
            host = names[loaded.code.host]
            return lambda frame: Event("host", (site.name,), host, tuple(read(frame)), ())
        case ins.RunSegment(sizes=int(sizes)):
            placed = loaded.code.segments[instruction.segment]
            launches, inputs = placed.segment.launches, placed.segment.inputs
            nodes = tuple({name: None for launch in launches for name in launch.nodes})
            alone = len(placed.segment.steps) == len(launches) == 1
            formula = Formula(launches[0].sizes if alone else ())

            def describe(frame: Frame) -> Event:
                operands = tuple(read(frame))
                return Event(
                    "kernel" if alone else "segment",
                    nodes,
                    names[placed.device],
                    operands[:inputs],
                    operands[inputs:],
                    launches[0].kernel if alone else None,
                    frame[sizes][formula],
                )

            return describe
    return None
