"""The register tile of the small matrix products inside Numba kernels."""

from typing import Any

from graphadv_kernels.runtime.launcher import device_function
from graphadv_kernels.runtime.vectors import BLOCK, load_block, zeros


@device_function
def four_rows(
    a: Any, a_at: int, a_row: int, a_step: int, rows: int, b: Any, b_at: int, b_step: int, columns: int, depth: int
) -> tuple[Any, Any, Any, Any]:
    """Four rows and BLOCK columns of a product: Σₖ a[a_at + r · a_row + k · a_step] · b[b_at + k · b_step + c].

    Only `rows` rows and `columns` columns are read. Further rows repeat the last, and columns are 0.
    """
    second, third, fourth = min(1, rows - 1) * a_row, min(2, rows - 1) * a_row, min(3, rows - 1) * a_row
    p = q = r = s = zeros(b, BLOCK)
    for k in range(depth):
        values, at = load_block(b, b_at + k * b_step, columns), a_at + k * a_step
        p += values * a[at]
        q += values * a[at + second]
        r += values * a[at + third]
        s += values * a[at + fourth]
    return p, q, r, s
