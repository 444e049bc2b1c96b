"""The kernels, in Numba CUDA. Each is put together from small device functions that are all inlined.

Device functions cast after nearly every operation. Numba widens integers to 64 bits, and the cast is what
lets the compiler narrow them again; in the tests' simulator it makes NumPy wrap as the GPU does.
"""
