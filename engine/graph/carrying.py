"""How a stream and the function that is compiled for it hand state to each other.

The function, `STEP`, takes the inputs that are fed, then the carried tensors in order, and then
the cache lengths. It gives the outputs that are returned, the carried tensors, and the new lengths.

A carried tensor that is appended to is a **buffer**: along one axis it has a capacity, of which a
length is in use, and the function writes to it in place. Buffers that always have one length share
a **cache length**, an empty tensor of the shape `[0, capacity, length]`.

`GroupQueryAttention` may write below the length, and a failed step must be able to undo that. Its
cache length has a fourth size, the number of last positions that the stream has backed up. A write
further back is not made, and raises `NOT_BACKED_UP`; the stream backs up more, and tries again.
"""

from typing import NamedTuple

from engine.graph.site import Site

STEP = "main (step)"
#: The name of a cache length starts so. Saved files hold this text.
CACHE_LENGTH = "capacity of "
#: The site of the guard that fails if the buffers have no room for a step.
NO_ROOM = Site("capacity", "stream")
NOT_BACKED_UP = "it would overwrite positions of the cache that are not backed up"


class Carrying(NamedTuple):
    #: Each carried output, and its input.
    pairs: tuple[tuple[str, str], ...]
    #: Outputs of which only the last position is wanted, each with that axis.
    last: tuple[tuple[str, int], ...] = ()
    #: One of those, which has logits, and from which the step chooses: see `engine.graph.sampling`.
    chosen: str | None = None
    #: Whether a failed step must leave the state as it was. A generator drops such a stream.
    is_atomic: bool = True
