"""What the kernels and their callers have in common."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
# The values of a tensor, as a compiled loop takes them: fp32, or bf16 as its bits in uint16.
Array = NDArray[Any]

# The score of a key that a query does not see. It is finite, so that a query that sees nothing in one block of keys
# gets a weight of 0 there, and not NaN.
MASK_VALUE = -1e30
