"""What the package imports, and the types that it ships."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# Only the modules that define the types are read. With all, it takes a minute.
SETTINGS = """
[mypy]
mypy_path = {root}
cache_dir = {root}/build/types
warn_unused_ignores = True
follow_imports = skip
[mypy-numpy.*,nibabel.*,xarray,xarray.core.*,xarray.computation.*,dask,dask.array,dask.array.core,dask.base]
follow_imports = silent
[mypy-torch,torch._C,torch._tensor,poolcli,poolcli.api,poolcli.keywords,poolcli.report]
follow_imports = silent
"""
CALLS = """
from typing import Any, assert_type

import dask.array, nibabel, numpy as np, torch, xarray
from numpy.typing import NDArray

import poolcli

def calls(tensor: torch.Tensor, lazy: dask.array.Array, named: xarray.DataArray, image: nibabel.Nifti1Image) -> None:
    assert_type(poolcli.pool(np.zeros(4), factor=2), NDArray[Any])
    assert_type(poolcli.pool([1, 2], factor=2, return_indices=True), tuple[NDArray[Any], NDArray[Any]])
    assert_type(poolcli.pool(tensor, factor=2, dtype=torch.bfloat16), torch.Tensor)
    assert_type(poolcli.pool(tensor, factor=2, return_indices=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(poolcli.unpool(tensor, tensor, tensor.shape, axes="ncyx"), torch.Tensor)
    assert_type(poolcli.pool_backward(lazy, lazy, factor=2), dask.array.Array)
    assert_type(poolcli.pool(named, factor={"time": 2}), xarray.DataArray)
    assert_type(poolcli.unpool(named, named, named.sizes), xarray.DataArray)
    assert_type(poolcli.pool(image, like=image), nibabel.Nifti1Image)
    assert_type(poolcli.pool(image, factor=2, return_indices=True), tuple[nibabel.Nifti1Image, NDArray[Any]])
    assert_type(poolcli.unpool(image, [0], image), nibabel.Nifti1Image)
    assert_type(poolcli.fractions(image, factor=2), nibabel.Nifti1Image)
    assert_type(poolcli.fractions("in.nii", "out.nii", factor=2), poolcli.Report)
    poolcli.pool(tensor, kernal=2)  # type: ignore[call-overload]
"""


def test_no_library_is_imported_unless_its_object_is_given():
    script = """
import sys, poolcli
poolcli.pool([1.0, 2.0], factor=2), poolcli.compat.MaxPool1d(2)([[1.0], [2.0]])
assert not {"torch", "dask", "xarray", "nibabel"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_type_checker_sees_that_what_goes_in_comes_out(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    root = Path(__file__).parents[2]
    settings = tmp_path / "mypy.ini"
    settings.write_text(SETTINGS.format(root=root.as_posix()))
    told, _, status = mypy.run(["--config-file", str(settings), "-c", CALLS])
    assert status == 0, told
