"""The reference interpreter: runs an unoptimised graph with NumPy.

It folds constants, and it is the oracle for the passes and code generators, so it shares neither.
"""
