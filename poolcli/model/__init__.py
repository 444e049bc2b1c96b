"""Pure values: volumes, geometry, metadata, windows, methods and operations. No I/O and no Numba."""
