"""What the operations share: back-end choice, memory, noise, and Numba and Triton support."""
