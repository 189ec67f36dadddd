"""A model's files, held open and mapped, on the disk or on the hub."""
