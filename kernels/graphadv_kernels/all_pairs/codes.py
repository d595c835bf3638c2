"""How the weight of an absent pair fits into one byte.

Sign steps and clamping leave a weight a whole number of steps from its random start, from 0, or
from ε. A byte holds which of the three, and that number. The start is a hash of the pair.
"""

from typing import NamedTuple

FROM_NOISE, FROM_ZERO, FROM_EPS, FIXED = 32, 96, 160, 255  # a code is one of these, plus the steps
MAX_STEPS = 31
AS_GIVEN, TRANSPOSED, SYMMETRIC = 0, 1, 2  # how a matrix's row and column name a pair


class Box(NamedTuple):
    """What turns codes into weights."""

    eps: float
    step: float
    start: float  # the weight starts at `start` · noise, clamped to [0, eps]
    key: int
