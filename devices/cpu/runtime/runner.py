"""Runs a segment's table of launches and jumps. Python calls it as a built-in function."""

from devices.cpu.runtime import layout
from devices.cpu.runtime.intrinsics import (
    FLOAT_MODE,
    c_function,
    exchange_float_mode,
    native,
    peek,
    peek_byte,
    poke,
)
from devices.cpu.runtime.workers import run_tasks

# Reading addresses here, from the objects themselves, saves microseconds for each array.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
_STEP_CYCLES = 50

_release_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
_from_python, _to_python = c_function("PyLong_AsLongLong"), c_function("PyLong_FromLongLong")


@native
def _argument(place: int, state: int, operands: int, workspace: int) -> int:
    number, base = peek(place), peek(place + 8)
    if base >= layout.FIRST_OPERAND_BASE:
        array = peek(operands + _TUPLE_ITEMS + 8 * (base - layout.FIRST_OPERAND_BASE))
        return peek(array + _ARRAY_DATA)
    if base == layout.FAULT_BASE:
        return state + layout.STATE_FAULT
    return number + workspace * base


@native
def _steps(table: int, state: int, operands: int, workspace: int) -> int:
    pool, threads = peek(table + layout.TABLE_POOL), peek(table + layout.TABLE_THREADS)
    arguments, scratch = state + layout.STATE_ARGUMENTS, state + layout.STATE_SCRATCH
    position = max(peek(state + layout.STATE_POSITION), layout.TABLE_STEPS)
    poke(state + layout.STATE_POSITION, 0)
    end, spent = peek(table + layout.TABLE_BYTES), 0
    while position < end:
        if spent > layout.BUDGET_CYCLES:
            poke(state + layout.STATE_POSITION, position)
            return layout.PAUSED
        step = table + position
        function, tasks = peek(step + layout.STEP_FUNCTION), peek(step + layout.STEP_TASKS)
        count = peek(step + layout.STEP_COUNT)
        position += layout.STEP_ARGUMENTS + 16 * count
        spent += peek(step + layout.STEP_CYCLES) + _STEP_CYCLES
        for n in range(count):
            place = step + layout.STEP_ARGUMENTS + 16 * n
            poke(arguments + 8 * n, _argument(place, state, operands, workspace))
        if function == 0:
            if count == 0 or peek_byte(peek(arguments)) == 0:
                position = tasks
            continue
        run_tasks(pool, threads, function, arguments, tasks, scratch)
        fault = peek(state + layout.STATE_FAULT)
        if fault:
            poke(state + layout.STATE_FAULT, 0)
            return fault
    return 0


@native
def run(_: int, given: int, count: int) -> int:
    """`run(table, state, operands, workspace)`: two arrays, a tuple of arrays and an address."""
    table, state = peek(peek(given) + _ARRAY_DATA), peek(peek(given + 8) + _ARRAY_DATA)
    operands, workspace = peek(given + 16), _from_python(peek(given + 24))
    workspace = workspace or state + layout.STATE_WORKSPACE
    thread = 0 if peek(table + layout.TABLE_HOLDS_GIL) else _release_gil(0)
    mode = exchange_float_mode(FLOAT_MODE)
    status = _steps(table, state, operands, workspace)
    exchange_float_mode(mode)
    if thread:
        _take_gil(thread)
    return _to_python(status)
