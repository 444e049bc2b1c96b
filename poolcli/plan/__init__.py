"""Pure values and arithmetic: axes, windows, geometry, types and blocks. No I/O and no Numba."""
