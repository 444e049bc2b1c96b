"""With no extra, driver or GPU there is one clear error, and a CPU run knows nothing of CUDA."""

import numpy as np
import pytest

from tests.kernels.cuda.support import python

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(("flags", "device"), [(["--device", "cuda"], ""), ([], "cuda")])
def test_the_command_gives_one_error_and_no_output(tmp_path, flags, device):
    np.save(tmp_path / "in.npy", np.ones((4, 4, 4), "f4"))
    arguments = ["avg", "--factor", "2", *flags, tmp_path / "in.npy", tmp_path / "out.npy"]
    done = python("-m", "poolcli", *arguments, POOLCLI_DEVICE=device, **NO_GPU)
    message = " ".join(done.stderr.split())
    assert done.returncode != 0
    assert "--device cuda" in message
    assert "pip install '.[cuda]'" in message or "use --device cpu" in message
    assert "Traceback" not in message
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


def test_python_gets_a_resource_error():
    done = python("-c", "import poolcli; poolcli.pool([1.0, 2.0], 'avg', factor=2, device='cuda')", **NO_GPU)
    assert done.stderr.splitlines()[-1].startswith('poolcli.errors.ResourceError: device="cuda"')


def test_a_cpu_run_imports_nothing_of_cuda():
    script = (
        "import sys, poolcli; print(poolcli.pool([1.0, 2.0], 'avg', factor=2), "
        "[name for name in sys.modules if name.startswith(('cuda', 'poolcli.kernels.cuda', 'numba.cuda.api'))])"
    )
    assert python("-c", script, POOLCLI_DEVICE="").stdout.strip() == "[1.5] []"
