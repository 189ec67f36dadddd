"""Turns a graph into kernels and bytecode."""
