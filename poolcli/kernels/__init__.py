"""The CPU kernel provider: arrays in, arrays out. Only `jit` imports Numba, and only to compile."""
