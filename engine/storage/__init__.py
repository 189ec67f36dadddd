"""Programs on disk: the container, the codec, saved executables and the whole-program cache."""
