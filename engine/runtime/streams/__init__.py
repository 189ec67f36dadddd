"""State that is carried from step to step, such as a KV cache."""
