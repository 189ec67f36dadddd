"""Developer tools: the profiler, comparison, inspection, the doctor and the Ray predictor."""
