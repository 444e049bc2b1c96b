"""The Numba source of the kernels. Each family's `build(spec)` gives a function and its argument types.

Kernels are serial, work on raw pointers, and neither allocate nor raise, so their object code runs without
Numba. (A `range` with a run-time step can raise.) Whatever a closure captures from the spec
is a constant to the compiler.
"""
