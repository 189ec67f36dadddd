"""The operating system. Nothing outside this package asks which one it is on.

Each module gives one topic the same interface on Linux, macOS and Windows.
"""
