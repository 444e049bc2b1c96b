"""The GPU's kernels. Only `jit` imports Numba, and only to compile."""
