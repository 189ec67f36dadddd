"""Divides a model that does not fit among devices, for the least predicted time.

`stages` cuts the graph into runs of nodes that stay together, and `costs` gives each its time and
bytes. That is a `problem` of numbers alone, which `search` solves. `trials` compiles the answer,
and solves again with what that showed until the code's own need fits.
"""
