"""The kernels, in Numba CUDA. Each is put together from small device functions that are all inlined."""

import numpy as np

# numba-cuda 0.30 cannot compile anything without this alias, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)
