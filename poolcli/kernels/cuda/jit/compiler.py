"""From a spec to a kernel function, to PTX, to machine code."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit import folding, gradients, indices, selecting, voxels
from poolcli.kernels.cuda.jit.machine import cuda, thread_number
from poolcli.kernels.cuda.jit.tools import Context, Helper, Job, scalar
from poolcli.kernels.cuda.jit.walking import thread_work
from poolcli.kernels.cuda.specs import (
    THREADS_PER_BLOCK,
    Arguments,
    Axis,
    ClaimJob,
    ConvertJob,
    Extent,
    FillJob,
    FoldJob,
    KernelSpec,
    NormGradientJob,
    Numbers,
    SelectJob,
    SlabWinningsJob,
    UnpoolJob,
    WinningsJob,
)
from poolcli.kernels.specs import storage_type

_JOBS: dict[type, Callable[[Any], Job]] = {
    FoldJob: folding.fold_job,
    SelectJob: selecting.select_job,
    WinningsJob: gradients.winnings_job,
    SlabWinningsJob: gradients.slab_winnings_job,
    ClaimJob: indices.claim_job,
    UnpoolJob: indices.unpool_job,
    NormGradientJob: gradients.norm_gradient_job,
    ConvertJob: voxels.convert_job,
    FillJob: voxels.fill_job,
}


class Kernel(NamedTuple):
    function: Helper
    pointer_types: tuple[np.dtype, ...]


def build(spec: KernelSpec) -> Kernel:
    job = _JOBS[type(spec.job)](spec.job)
    work, index, slots, slot_type = (
        thread_work(spec, job),
        scalar(spec.index_type),
        job.slots,
        scalar(job.slot_type),
    )

    def pool(source: Any, beside: Any, own: Any, target: Any, trouble: Any, arguments: Any) -> None:
        thread = index(thread_number())
        if thread < index(arguments.threads):
            room, weights = cuda.local.array(slots, slot_type), cuda.local.array(slots, np.float64)
            context = Context(
                source, beside, own, target, trouble,
                arguments.numbers, arguments.own_numbers, arguments.constants, room, weights,
            )  # fmt: skip
            work(context, arguments, thread, 0)

    return Kernel(pool, tuple(map(storage_type, (job.source, job.beside, job.own, job.target, job.trouble))))


def compile_ptx(spec: KernelSpec, capability: tuple[int, int]) -> str:
    from numba.cuda import types
    from numba.cuda.typing.typeof import typeof

    function, pointer_types = build(spec)
    axes, extents = (Axis(*[0] * len(Axis._fields)),) * len(spec.axes), (Extent(),) * len(spec.axes)
    pointers = [types.CPointer(getattr(types, dtype.name)) for dtype in pointer_types]
    arguments = Arguments(0, 0, (0,) * spec.constants, Numbers(), Numbers(), axes, extents, extents)
    signature = (*pointers, typeof(arguments))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return cuda.compile_ptx(function, signature, cc=capability, launch_bounds=THREADS_PER_BLOCK)[0]


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """The driver could do this too, but it refuses PTX from a toolkit newer than itself."""
    from cuda.bindings import nvjitlink

    text = ptx.encode()
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "pool")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)


def compile_kernel(spec: KernelSpec, capability: tuple[int, int]) -> bytes:
    """A line with the kernel's name, then its cubin."""
    ptx = compile_ptx(spec, capability)
    return re.findall(r"\.entry\s+([\w$]+)", ptx)[0].encode() + b"\n" + assemble(ptx, capability)
