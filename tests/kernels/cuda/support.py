import os
import subprocess
import sys
from pathlib import Path

import pytest

from poolcli.kernels.cuda.gpu import is_simulated

needs_gpu = pytest.mark.skipif(is_simulated(), reason="needs a real GPU")


def python(*arguments, **environment):
    root = str(Path(__file__).parents[2])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": root} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
