"""Fork and join. Each thread has a seat with a range of tasks, and then takes from the others'.

A thread reads the job only after it has claimed a task, and the job cannot end before that task
does, so a late worker never sees a stale job. The caller works too, and waits only for tasks that
were claimed. One job runs at a time: a caller that finds the pool taken does its tasks alone.

Nothing relies on x86's order of memory. What is plainly written is ordered by these pairs:

- The job and its inputs: `publish` of a range, and the `swap_if` that claims a task from it.
- Results and faults: a worker's `add` to the count of tasks done, and the caller's `observe` of it.
- One caller's job and the next's: `publish` and `swap_if` of the pool's being taken.

A caller publishes a range and then looks for a sleeper, who does the opposite. The `fence` keeps
that store before that load, so at least one of them sees the other.
"""

from devices.cpu.runtime import layout
from devices.cpu.runtime.intrinsics import (
    FLOAT_MODE,
    add,
    c_function,
    call,
    exchange_float_mode,
    fence,
    native,
    observe,
    pause,
    peek,
    poke,
    publish,
    swap_if,
)
from devices.system.threads import CLOCK, FOREVER, LOCK, TIME_UTC, UNLOCK, WAIT, WAKE, YIELD

#: How long a worker spins after its last task, before it sleeps.
_SPIN_NANOSECONDS = 1_000_000
_SPINS_BETWEEN_CHECKS = 512
_LOW = (1 << 32) - 1

_lock, _unlock = c_function(LOCK), c_function(UNLOCK)
_wait, _signal = c_function(WAIT), c_function(WAKE)
_yield_core, _read_clock = c_function(YIELD), c_function(CLOCK)


@native
def _seat(pool: int, number: int) -> int:
    return pool + layout.POOL_SEATS + number * layout.SEAT_BYTES


@native
def _has_tasks(seat: int) -> bool:
    tasks = observe(seat + layout.SEAT_RANGE)
    return tasks & _LOW < tasks >> 32


@native
def _drain(pool: int, seat: int, is_own: bool, scratch: int) -> int:
    """Runs a seat's tasks: its owner from the front, and others from the back."""
    done = 0
    while True:
        tasks = observe(seat + layout.SEAT_RANGE)
        if tasks & _LOW >= tasks >> 32:
            return done
        if swap_if(seat + layout.SEAT_RANGE, tasks, tasks + 1 if is_own else tasks - (1 << 32)):
            task = tasks & _LOW if is_own else (tasks >> 32) - 1
            function, arguments = (
                peek(pool + layout.JOB_FUNCTION),
                peek(pool + layout.JOB_ARGUMENTS),
            )
            call(function, arguments, task, peek(pool + layout.JOB_TASKS), scratch)
            done += 1


@native
def _help(pool: int, number: int, scratch: int) -> int:
    poke(scratch, 0)  # The note that a launch's tasks leave for each other.
    done = _drain(pool, _seat(pool, number), True, scratch)
    threads = observe(pool + layout.JOB_THREADS)  # With no task claimed, it may be changing.
    for distance in range(1, threads):
        other = number + distance
        done += _drain(pool, _seat(pool, other - threads * (other >= threads)), False, scratch)
    return done


@native
def run_tasks(pool: int, threads: int, function: int, given: int, tasks: int, scratch: int) -> None:
    threads = min(threads, tasks)
    if threads < 2 or not swap_if(pool + layout.POOL_TAKEN, 0, 1):
        poke(scratch, 0)
        for task in range(tasks):
            call(function, given, task, tasks, scratch)
        return
    poke(pool + layout.JOB_FUNCTION, function)
    poke(pool + layout.JOB_ARGUMENTS, given)
    poke(pool + layout.JOB_TASKS, tasks)
    publish(pool + layout.JOB_THREADS, threads)
    finished = observe(pool + layout.POOL_DONE)  # A late worker may still be adding its zero.
    for number in range(threads):
        first, end = number * tasks // threads, (number + 1) * tasks // threads
        publish(_seat(pool, number) + layout.SEAT_RANGE, first | end << 32)
    fence(0)
    for number in range(1, threads):
        seat = _seat(pool, number)
        if observe(seat + layout.SEAT_ASLEEP) and swap_if(seat + layout.SEAT_ASLEEP, 1, 0):
            _lock(seat + layout.SEAT_MUTEX)
            _unlock(seat + layout.SEAT_MUTEX)
            _signal(seat + layout.SEAT_CONDITION)
    finished += tasks - _help(pool, 0, scratch)
    spins = 0
    while observe(pool + layout.POOL_DONE) != finished:
        pause(0)
        spins += 1
        if spins % _SPINS_BETWEEN_CHECKS == 0:
            _yield_core(0)
    publish(pool + layout.POOL_TAKEN, 0)


@native
def _now(scratch: int) -> int:
    _read_clock(scratch, TIME_UTC)
    return peek(scratch) * 1_000_000_000 + (peek(scratch + 8) & _LOW)


@native
def _sleep(seat: int) -> None:
    _lock(seat + layout.SEAT_MUTEX)
    swap_if(seat + layout.SEAT_ASLEEP, 0, 1)
    while observe(seat + layout.SEAT_ASLEEP) and not _has_tasks(seat):
        _wait(seat + layout.SEAT_CONDITION, seat + layout.SEAT_MUTEX, FOREVER, 0)
    publish(seat + layout.SEAT_ASLEEP, 0)
    _unlock(seat + layout.SEAT_MUTEX)


@native
def work(pool: int, number: int, scratch: int) -> int:
    """The whole life of a worker."""
    exchange_float_mode(FLOAT_MODE)
    seat, spins, idle_since = _seat(pool, number), 0, 0
    while number > 0:
        if _has_tasks(seat):
            add(pool + layout.POOL_DONE, _help(pool, number, scratch))
            spins = 0
            continue
        pause(0)
        spins += 1
        if spins == _SPINS_BETWEEN_CHECKS:
            idle_since = _now(scratch)
        elif spins % _SPINS_BETWEEN_CHECKS == 0:
            _yield_core(0)
            if not 0 <= _now(scratch) - idle_since <= _SPIN_NANOSECONDS:  # Clocks get set back.
                _sleep(seat)
                spins = 0
    return 0
