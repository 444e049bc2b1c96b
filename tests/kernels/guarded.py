"""Runs steps with guard zones round every buffer, since pointer kernels check no bounds."""

import contextlib
from unittest import mock

import numpy as np

from poolcli.kernels import scratch
from poolcli.kernels.cpu import tables
from poolcli.kernels.cpu.steps import make_step
from poolcli.model.grid import Grid
from poolcli.model.volume import Volume, region_shape
from poolcli.model.window import input_region
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_pooling
from poolcli.run.arrays import prepare
from tests.planning import parsed

GUARD = 4096
# As any float type this is a NaN, and as an integer an extreme, so a stray read spoils a result.
POISON = 0xFF


@contextlib.contextmanager
def tuned_kernels():
    """Give small arrays the kernels that large ones get."""
    make_step.cache_clear()
    prepare.cache_clear()
    try:
        with mock.patch.object(tables, "LEAST_TUNED_WORK", 0):
            yield
    finally:
        make_step.cache_clear()
        prepare.cache_clear()


@contextlib.contextmanager
def guarded_memory():
    """Yields a function that makes guarded arrays. Scratch buffers are guarded too, and never reused."""
    zones = []

    def guarded_bytes(count):
        zones.append(np.full(count + 2 * GUARD, POISON, np.uint8))
        return zones[-1][GUARD : GUARD + count]

    def take(self, name, count):
        buffer = guarded_bytes(count)
        return buffer, zones[-1].ctypes.data + GUARD

    def guarded(shape, dtype):
        return guarded_bytes(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

    with mock.patch.object(scratch.Scratch, "_take", take):
        yield guarded
    for zone in zones:
        assert (zone[:GUARD] == POISON).all() and (zone[-GUARD:] == POISON).all(), (
            "a kernel wrote out of bounds"
        )


def in_blocks(arrays, method, options, most):
    """What pool or pool_backward gives, but computed in guarded blocks no longer than `most` a side."""
    volumes = [Volume.strided(array.shape, array.dtype, array.strides) for array in arrays]
    plan = (plan_gradient if len(arrays) == 2 else plan_pooling)(*volumes, parsed(method, **options))
    step, order = make_step(plan.operation), plan.input.order
    divisible = len(step.shape) - step.whole_axes
    block = tuple(min(length, most) if axis < divisible else length for axis, length in enumerate(step.shape))
    grid, result = Grid(step.shape, block, tuple(range(len(block)))), np.empty(step.shape, step.dtype)
    for region in map(grid.region, range(grid.count)):
        with guarded_memory() as guarded:
            inputs = []
            for array, reaches in zip(arrays, step.reaches, strict=True):
                if reaches:
                    part = array.transpose(order)[input_region(reaches, region)]
                    assert all(
                        size <= reach.span(n)
                        for size, reach, n in zip(part.shape, reaches, block, strict=True)
                    )
                    inputs.append(guarded(part.shape, part.dtype))
                    inputs[-1][...] = part
            out = guarded(region_shape(region), step.dtype)
            step.compute(inputs, out, region)
        result[region] = out
    return result.transpose(np.argsort(order))


def assert_same_bits(one, other):
    assert (one.dtype, one.shape) == (other.dtype, other.shape)
    assert one.tobytes() == other.tobytes()
