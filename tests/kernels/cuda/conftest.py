"""POOLCLI_TEST_CUDA picks the tests, because one process cannot both simulate and compile.

Unset: those that need no extra. `run`: those for a GPU or the simulator. `compile`: those for the compiler.
"""

import os
from pathlib import Path

_FILES = {path.name for path in Path(__file__).parent.glob("test_*.py")}
_WITHOUT_GPU = {"": {"test_unavailable.py"}, "compile": {"test_unavailable.py", "test_compiling.py"}}
_CHOSEN = _WITHOUT_GPU.get(os.environ.get("POOLCLI_TEST_CUDA", ""), _FILES - _WITHOUT_GPU["compile"])

collect_ignore = sorted(_FILES - _CHOSEN)
