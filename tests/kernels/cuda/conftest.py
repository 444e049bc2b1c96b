"""POOLCLI_TEST_CUDA picks the tests, because one process cannot both simulate and compile.

Unset: those that need no extra. `run` or `simulate`: those for a GPU, real or simulated. `compile`: those for
the compiler.
"""

import os
from pathlib import Path

from tests.kernels.cuda import simulator
from tests.kernels.cuda.support import IS_SIMULATED

if IS_SIMULATED:
    simulator.install()

_FILES = {path.name for path in Path(__file__).parent.glob("test_*.py")}
_WITHOUT_GPU = {"": {"test_unavailable.py"}, "compile": {"test_unavailable.py", "test_compiling.py"}}
_CHOSEN = _WITHOUT_GPU.get(os.environ.get("POOLCLI_TEST_CUDA", ""), _FILES - _WITHOUT_GPU["compile"])

collect_ignore = sorted(_FILES - _CHOSEN)
