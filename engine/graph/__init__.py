"""Nodes, types, functions and ports: data only."""
