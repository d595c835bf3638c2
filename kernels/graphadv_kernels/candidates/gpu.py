"""On a GPU, the few element-wise passes of the reference run once an epoch and never wait."""

from graphadv_kernels.candidates.reference import lay

__all__ = ["lay"]
