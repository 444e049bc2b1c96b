"""The CPU's kernels. Only `jit` imports Numba, and only to compile."""
