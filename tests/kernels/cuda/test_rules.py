"""The CPU's tests of ties, colours and rounding, on the GPU."""

import inspect

import pytest

from tests.kernels import test_mode, test_rounding

for module in (test_mode, test_rounding):
    for name, test in inspect.getmembers(module, inspect.isfunction):
        if name.startswith("test_") and "device" in inspect.signature(test).parameters:
            globals()[name] = test


@pytest.fixture
def device():
    return "cuda"
