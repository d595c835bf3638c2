"""On a GPU, the few element-wise passes of the reference run once an epoch and never wait."""

from graphadv_kernels.candidates.reference import lay, lay_values

__all__ = ["lay", "lay_values"]
