"""The memory that Python and the native routines share. Offsets are in bytes; fields are int64."""

#: Working memory for each thread that runs kernels. Only the pages that are used become real.
THREAD_SCRATCH = 8 << 20

# A call's state: where it is, its fault flag, the arguments of its current launch, and scratch.
STATE_POSITION, STATE_FAULT, STATE_ARGUMENTS, STATE_SCRATCH = 0, 64, 128, 1 << 20
#: A workspace this small comes with the state, as asking an allocator would outlast the run.
SMALL_WORKSPACE = 32 << 10
STATE_WORKSPACE = STATE_SCRATCH + THREAD_SCRATCH
STATE_BYTES = STATE_WORKSPACE + SMALL_WORKSPACE

# A table starts with this header, and then has a record for each step.
TABLE_POOL, TABLE_THREADS, TABLE_BYTES, TABLE_HOLDS_GIL, TABLE_STEPS = 0, 8, 16, 24, 32
# A record. A jump has no function, the position to go to in place of tasks, and its condition, if
# any, as its argument. Each argument is two fields: a number, and the base to add to it.
STEP_FUNCTION, STEP_TASKS, STEP_CYCLES, STEP_COUNT, STEP_ARGUMENTS = 0, 8, 16, 24, 32
NO_BASE, WORKSPACE_BASE, FAULT_BASE, FIRST_OPERAND_BASE = range(4)

#: The runner returns 0 when it is done, a fault's code, or this when its budget is spent.
PAUSED = -1
BUDGET_CYCLES = 100_000_000

# The pool: its current job, and then a queue for each thread. Fields that different threads write
# are two cache lines apart.
POOL_TAKEN, POOL_DONE = 0, 128
JOB_FUNCTION, JOB_ARGUMENTS, JOB_TASKS, JOB_THREADS = 256, 264, 272, 280
POOL_QUEUES, QUEUE_BYTES = 512, 512
# A queue's range of tasks is `next | end << 32`.
QUEUE_RANGE, QUEUE_ASLEEP, QUEUE_MUTEX, QUEUE_CONDITION = 0, 128, 256, 384
MOST_THREADS = 256

#: x86's floating-point mode in a kernel, and inside its GEMM. Every exception is masked, and has
#: its flag set already, since raising a flag is slow.
MXCSR_KEEPING, MXCSR_FLUSHING = 0x1FBF, 0x9FFF
