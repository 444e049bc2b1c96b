"""Every kind of kernel compiles for compute capability 9.0, with no GPU."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numba.cuda import dispatcher

from poolcli.kernels.cuda.gpu import _words, machine_code
from poolcli.kernels.cuda.jit import compiler
from poolcli.kernels.cuda.program import View
from poolcli.kernels.cuda.recipes import Recipe, dense_program
from poolcli.kernels.cuda.specs import ClaimJob
from poolcli.kernels.cuda.steps import _filling
from poolcli.kernels.cuda.unpooling import unpooling_program
from poolcli.model.volume import Scaling, Volume, whole
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_pooling
from poolcli.run.calls import Call
from poolcli.run.planning import plan_call
from tests.planning import parsed

HOPPER = (9, 0)
PADDED = {"kernel": 3, "stride": 2, "dilation": 3, "padding": 1}
SKIPPING = {"nan": "omit", "ignore": 1}
FORWARD = [
    ("avg", "f4", {"factor": 2, "shape": (64, 64, 64)}),
    ("avg", "f8", {"factor": 100, **SKIPPING}),
    ("avg", "u1", {"size": 7, "shape": (20,), "weights": "equal"}),
    ("avg", "u1", {"factor": (2, 2.27, 0.4), "shape": (20, 20, 20)}),
    ("avg", "f8", {"factor": 70.5, **SKIPPING}),
    ("avg", "u8", {"factor": 1.5, "ignore": 1}),
    ("sum", "i2", {"factor": 1.5, "ignore": 1, "dtype": "int16"}),
    ("nearest", "c8", {"factor": 3}),
    ("mode", "u2", {"factor": 2.27, "shape": (20, 20, 20)}),
    ("mode", "f4", {"factor": 1.5, "ties": "smallest", **SKIPPING}),
    ("avg", "i8", {**PADDED, "count_pad": True, "ignore": 1}),
    ("avg", "c8", {"factor": 2, "nan": "omit", "scaled": True}),
    ("sum", "u8", {"factor": 2, "dtype": "int8"}),
    ("sum", "?", {"kernel": 70}),
    ("max", "f2", {"factor": 2, **SKIPPING, "dtype": "uint8"}),
    ("min", "f4", {"factor": 2, "shape": (2**32,)}),
    ("lp", "i2", {"factor": 2, "power": 1.5, "dtype": "float16"}),
    ("lp", "f8", {"factor": 2}),
    ("median", "f4", {**PADDED, **SKIPPING}),
    ("mode", "u8", {"factor": 4, "ties": "smallest"}),
    ("mode", "f4", {"factor": 2, "shape": (9, 9, 9), "tie_order": "f", **SKIPPING}),
    ("mode", "u4", {"factor": 4, "shape": (8, 8, 8)}),
    ("avg", "i8", {"factor": 3, "dtype": "float32"}),
    ("avg", "?", {"factor": 3}),
]
BACKWARD = [
    ("avg", "f4", {"size": 7, "shape": (20,), **SKIPPING}),
    ("avg", "f4", {"size": 7, "shape": (20,), "weights": "equal", **SKIPPING}),
    ("avg", "f4", {"factor": (2, 0.4), "shape": (20, 20)}),
    ("max", "f4", PADDED),
    ("min", "u8", {"factor": 2}),
    ("max", "f4", {"kernel": (11, 3), "stride": (1, 2), "shape": (20, 20)}),
    ("lp", "f4", {"factor": 2}),
    ("lp", "f8", {"factor": 2, "power": 3}),
]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    # compile_ptx takes a capability, but asks the current GPU for that of each device function.
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=HOPPER))


def launches(method, stored, *, backward=False, shape=(200,), scaled=False, **options):
    volume = replace(Volume.plain(shape, np.dtype(stored)), scaling=Scaling(2.0, 1.0) if scaled else None)
    request = parsed(method, **options)
    plan = plan_pooling(volume, request)
    if backward:
        plan = plan_gradient(volume, Volume.plain(plan.output.shape, np.dtype("f4")), request)
    recipe = Recipe(plan.operation)
    return dense_program(recipe, tuple(slice(0, length) for length in recipe.shape)).launches


def checked_ptx(launch):
    ptx = compiler.compile_ptx(launch.spec, HOPPER)
    assert ".target sm_90" in ptx
    atomics = re.findall(r"\b(?:atom|red)\.\S+", ptx)
    assert bool(atomics) == isinstance(launch.spec.job, ClaimJob) and all(
        ".max.s" in each for each in atomics
    )
    parameters = re.findall(r"\.param \.[a-z](\d+)", re.search(r"\.entry[^(]*\(([^)]*)\)", ptx)[1])
    assert parameters == ["64"] * (len(launch.pointers) + len(list(_words(launch.arguments))))
    assert compiler.assemble(ptx, HOPPER).startswith(b"\x7fELF")
    return ptx


@pytest.mark.parametrize(
    ("method", "stored", "options"),
    FORWARD + [(method, stored, options | {"backward": True}) for method, stored, options in BACKWARD],
)
def test_kernels_compile(method, stored, options):
    for launch in launches(method, stored, **options):
        ptx = checked_ptx(launch)
        assert method != "mode" or "ld.local" not in ptx


@pytest.mark.parametrize(
    ("method", "stored", "shape", "options"),
    [
        ("max", "f4", (4, 9, 9, 9), {"kernel": 3, "stride": 2, "axes": "czyx"}),
        ("min", "f2", (20, 20), {"kernel": (11, 3), "tie_order": "f", **SKIPPING}),
        ("max", "u8", (200,), {"factor": 2, "ignore": 1}),
        ("min", "u1", (2**32,), {"factor": 2}),
    ],
)
def test_indices_and_their_gradient_compile(method, stored, shape, options):
    forward = plan_call(Call("indices", method, options), [Volume.plain(shape, np.dtype(stored))])
    saved = [Volume.plain(forward.output.shape, np.dtype(each)) for each in ("i8", "f4")]
    for level in (forward, plan_call(Call("saved backward", method, options, shape), saved)):
        for launch in dense_program(Recipe(level.operation), whole(level.operation.shape)).launches:
            assert "ld.local" not in checked_ptx(launch)


@pytest.mark.parametrize(("stored", "pitches"), [("f4", (4, 1)), ("c16", (1, 4))])
def test_unpooling_compiles(stored, pitches):
    volumes = [Volume.strided((4, 4), np.dtype(each), pitches) for each in ("i8", stored)]
    operation = plan_call(Call("unpool", "max", {}, (8, 8)), volumes).operation
    for launch in unpooling_program(operation, View((4, 1)), View((4, 1))).launches:
        checked_ptx(launch)


def test_padding_compiles():
    (launch,) = _filling(100, np.ones(1, "f2")).launches
    assert re.search(r"st\.(global\.)?[bu]16", checked_ptx(launch))


def test_machine_code_is_cached_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path))
    spec, compiled, assemble = launches("max", "u1", factor=2)[0].spec, [], compiler.assemble
    monkeypatch.setattr(compiler, "assemble", lambda *given: compiled.append(1) or assemble(*given))
    name, code = machine_code(spec, HOPPER)
    assert name in code
    assert (machine_code(spec, HOPPER), len(compiled)) == ([name, code], 1)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    machine_code(spec, HOPPER)
    entry.chmod(0o664)
    machine_code(spec, HOPPER)
    assert len(compiled) == 3
