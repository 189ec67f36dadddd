"""Loop nests: elementwise work and reductions, and scan, sort and scatter."""
