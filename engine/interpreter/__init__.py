"""The dataflow interpreter: runs an unoptimised graph with NumPy.

It folds constants, and it is the oracle for the passes and code generators, so it shares neither.
"""

from engine.interpreter import control as _control  # noqa: F401 (it registers the control forms)
