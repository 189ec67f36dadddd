"""`engine bench`, for a model and for allocators."""
