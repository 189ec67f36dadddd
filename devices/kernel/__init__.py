"""The neutral language of kernels: dtypes, sizes, expressions, weight formats and descriptions."""
