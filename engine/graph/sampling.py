"""How a stream's step is told to choose a token itself, so that the logits stay on their device.

Such a step is also fed `PORTS`. In place of the logits it gives a row of float64 for each sample:
its token, its greatest logit, which shows whether the model has failed, and any `LOGITS`.
"""

from typing import NamedTuple

from devices.kernel.dtypes import F64, U8
from engine.graph.ports import Port


class SamplingParameters(NamedTuple):
    """One sample's. By default the likeliest token is taken."""

    penalty: float = 1.0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    #: A uniform random number from 0, and below 1.
    draw: float = 0.0


#: Stands for a temperature of 0.
COLDEST = 1e-30

PARAMETERS = Port(
    "(controls)", "tensor(double)", F64, ("(samples)", len(SamplingParameters._fields))
)
#: A bit for each token that the penalty applies to, the lowest first. A row may end early.
SEEN = Port("(seen)", "tensor(uint8)", U8, ("(samples)", "(bytes seen)"))
#: Empty. Its second size is how many of the likeliest tokens are sorted, for top-p. Unless it is 0,
#: no token that is less likely than all of those is drawn.
RANKED = Port("(ranked)", "tensor(uint8)", U8, (0, "(tokens ranked)"))
#: Empty. Its second size is how many logits come back too, for options that the host applies.
LOGITS = Port("(logits)", "tensor(uint8)", U8, (0, "(logits wanted)"))
PORTS = PARAMETERS, SEEN, RANKED, LOGITS
