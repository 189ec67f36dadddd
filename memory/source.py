"""Where allocators get raw memory. Each device implements this."""

from typing import Protocol


class Source(Protocol):
    """A device's raw memory. Every address it gives is a multiple of `alignment`."""

    alignment: int

    def allocate(self, nbytes: int) -> int:
        """Return the address of `nbytes` new bytes, or raise MemoryError."""

    def free(self, address: int, nbytes: int) -> None:
        """Take back a whole block that `allocate` gave."""
