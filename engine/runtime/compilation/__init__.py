"""From what a caller names to an executable: loading, compiling, saving and pickling."""
