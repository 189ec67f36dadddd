"""Times each operation of a model through the VM's hooks, which plain calls never pass through."""

from engine.tools.profiler.profiler import Operation, Profiler, Totals

__all__ = ["Operation", "Profiler", "Totals"]
