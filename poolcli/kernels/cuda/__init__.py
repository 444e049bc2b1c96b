"""The CUDA kernel provider. Only `jit` and the simulator import Numba, and `jit` only to compile."""
