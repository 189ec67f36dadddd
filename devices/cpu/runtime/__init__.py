"""The hand-written native routines: the segment runner, the thread pool and the sort.

They are numba functions, compiled once and kept as object code in the disk cache like any kernel.
Only `layout` and `pool` may be imported without importing numba.
"""
