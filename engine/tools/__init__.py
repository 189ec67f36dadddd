"""What is built on models: the profiler, comparison, inspection and the Ray predictor."""
