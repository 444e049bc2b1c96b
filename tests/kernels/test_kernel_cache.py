"""The cache of compiled kernels is a short cut, and nothing that happens to it changes a result."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import poolcli
from poolcli.kernels import cache
from poolcli.kernels.cpu.jit import compiler
from poolcli.kernels.cpu.steps import PoolingStep
from poolcli.model.volume import Volume
from poolcli.plan.levels import plan_pooling
from tests.planning import parsed

SCRIPT = """
import sys, numpy, poolcli
print(*poolcli.pool(numpy.arange(6, dtype="u1"), "max", factor=2), "numba" in sys.modules)
"""
_MODULES = {}  # Compiling is slow, so each spec is really compiled once.


def start(folder):
    environment = os.environ | {"POOLCLI_CACHE_DIR": str(folder)}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True
    )


def pools_correctly():
    return poolcli.pool(np.arange(6, dtype="u1"), "max", factor=2).tolist() == [1, 3, 5]


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The specs compiled so far, with an empty cache and a `pool` that remembers no kernel between calls."""
    specs, compile_standalone = [], compiler.compile_standalone

    def counting(spec, machine):
        specs.append(spec)
        if spec not in _MODULES:
            _MODULES[spec] = compile_standalone(spec, machine)
        return _MODULES[spec]._replace(code=_MODULES[spec].code.clone())

    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_standalone", counting)
    monkeypatch.setattr(cache, "_kernels", _Forgetful())
    return specs


class _Forgetful(dict):
    def __getitem__(self, spec):
        return self.pop(spec)


def test_sixteen_processes_may_start_at_once_and_then_none_imports_numba(tmp_path):
    racers = [start(tmp_path) for _ in range(16)]
    assert all(racer.communicate(timeout=200)[0].startswith("1 3 5 ") for racer in racers)
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"]
    assert start(tmp_path).communicate(timeout=60)[0] == "1 3 5 False\n"


def test_a_corrupt_entry_is_compiled_again_and_replaced(tmp_path, compiled):
    assert pools_correctly() and pools_correctly() and len(compiled) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    good = entry.read_bytes()
    for number, bad in enumerate(
        (b"", good[:-100], good[:-500] + bytes(100) + good[-400:], os.urandom(999)), 2
    ):
        entry.write_bytes(bad)
        assert pools_correctly() and pools_correctly() and len(compiled) == number


def test_another_cpu_does_not_take_this_one_s_code(tmp_path, compiled, monkeypatch):
    assert pools_correctly()
    triple, name, features = cache.host_cpu()
    monkeypatch.setattr(cache, "host_cpu", lambda: (triple, name, features.rpartition(",")[0]))
    assert pools_correctly() and len(compiled) == 2
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_folder_that_cannot_be_written_is_harmless(tmp_path, compiled, monkeypatch):
    (tmp_path / "file").touch()  # Unlike a folder without write permission, this also stops root.
    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert pools_correctly() and pools_correctly() and len(compiled) == 2


def test_numba_takes_over_where_objects_cannot_be_loaded(compiled, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no loader on this platform")

    monkeypatch.setattr(cache, "_link", refuse)
    assert pools_correctly() and len(compiled) == 1


@pytest.mark.parametrize(
    ("method", "options"),
    [("avg", {"kernel": 11}), ("mode", {"factor": 8}), ("lp", {"factor": 2, "power": 1.5})],
)
def test_every_kernel_family_runs_without_numba(tmp_path, compiled, method, options):
    x = np.ones((24, 24, 24), "i8")
    for _ in range(2):
        poolcli.pool_backward(x, poolcli.pool(x, method, **options), method.replace("mode", "max"), **options)
    assert len(compiled) == len(set(compiled)) == len(list((tmp_path / "cache").iterdir()))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
@pytest.mark.parametrize(
    ("dtype", "method", "instruction"),
    [("u2", "avg", "paddd"), ("f4", "avg", "addpd"), ("u1", "max", "pmaxub")],
)
def test_inner_loops_are_vector_instructions(dtype, method, instruction):
    plan = plan_pooling(Volume.plain((256, 256, 256), np.dtype(dtype)), parsed(method, factor=2))
    (only_pass,) = PoolingStep(plan.operation).runner.passes
    machine = cache.target_machine()
    assembly = machine.emit_assembly(compiler.compile_standalone(only_pass.spec, machine).code)
    assert re.search(rf"\bv?{instruction}\b", assembly)
    assert "gather" not in assembly
