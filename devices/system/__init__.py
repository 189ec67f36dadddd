"""The operating system: locks, mappings, cores and fork."""
