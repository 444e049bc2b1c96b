import os
import subprocess
import sys
from pathlib import Path

import pytest

IS_SIMULATED = os.environ.get("POOLCLI_TEST_CUDA") == "simulate"
COMMAND = "tests.kernels.cuda.simulator" if IS_SIMULATED else "poolcli"
needs_gpu = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")


def python(*arguments, **environment):
    root = str(Path(__file__).parents[3])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": root} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
