"""The cache of compiled kernels is a short cut, and nothing that happens to it changes a result."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import poolcli
from poolcli.kernels.cpu import loading
from poolcli.kernels.cpu.jit import compiler
from poolcli.kernels.cpu.steps import PoolingStep
from poolcli.model.volume import Volume
from poolcli.plan.levels import plan_pooling
from tests.command import posix_only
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
def compiled(tmp_path, monkeypatch, caplog):
    """The specs compiled so far, with an empty cache and a `pool` that remembers no kernel between calls."""
    specs, compile_standalone = [], compiler.compile_standalone

    def counting(spec, machine):
        specs.append(spec)
        if spec not in _MODULES:
            _MODULES[spec] = compile_standalone(spec, machine)
        return _MODULES[spec]._replace(code=_MODULES[spec].code.clone())

    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_standalone", counting)
    monkeypatch.setattr(loading, "_kernels", _Forgetful())
    caplog.set_level("INFO", "poolcli")
    return specs


class _Forgetful(dict):
    def __getitem__(self, spec):
        return self.pop(spec)


@pytest.mark.slow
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


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize(
    ("shared", "mode"), [("entry", 0o664), ("folder", 0o775), ("folder", 0o1777), ("above", 0o777)]
)
def test_code_that_others_can_write_is_not_loaded(tmp_path, compiled, caplog, shared, mode):
    assert pools_correctly()
    (entry,) = (tmp_path / "cache").iterdir()
    {"entry": entry, "folder": entry.parent, "above": tmp_path}[shared].chmod(mode)
    assert pools_correctly() and len(compiled) == 2
    assert "can write" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_generous_umask_still_gives_a_private_cache(tmp_path, compiled, monkeypatch):
    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path / "new" / "cache"))
    before = os.umask(0o002)
    try:
        assert pools_correctly() and pools_correctly() and len(compiled) == 1
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o022 for path in tmp_path.rglob("*"))


def test_another_cpu_does_not_take_this_one_s_code(tmp_path, compiled, monkeypatch):
    assert pools_correctly()
    triple, name, features = loading.host_cpu()
    monkeypatch.setattr(loading, "host_cpu", lambda: (triple, name, features.rpartition(",")[0]))
    assert pools_correctly() and len(compiled) == 2
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_folder_that_cannot_be_written_is_harmless(tmp_path, compiled, monkeypatch):
    (tmp_path / "file").touch()  # Unlike a folder without write permission, this also stops root.
    monkeypatch.setenv("POOLCLI_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert pools_correctly() and pools_correctly() and len(compiled) == 2


@pytest.mark.slow
def test_numba_takes_over_where_objects_cannot_be_loaded(compiled, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no loader on this platform")

    monkeypatch.setattr(loading, "_link", refuse)
    assert pools_correctly() and len(compiled) == 1


@pytest.mark.parametrize(
    ("method", "options"),
    [("avg", {"kernel": 11}), ("mode", {"factor": 8}), ("lp", {"factor": 2, "power": 1.5})],
)
@pytest.mark.slow
def test_every_kernel_family_runs_without_numba(tmp_path, compiled, caplog, method, options):
    x = np.ones((24, 24, 24), "i8")
    for _ in range(2):
        poolcli.pool_backward(x, poolcli.pool(x, method, **options), method.replace("mode", "max"), **options)
    assert "cannot be linked" not in caplog.text
    assert len(compiled) == len(set(compiled)) == len(list((tmp_path / "cache").iterdir()))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
@pytest.mark.parametrize(
    ("dtype", "method", "instruction"),
    [("u2", "avg", "paddd"), ("f4", "avg", "addpd"), ("u1", "max", "pmaxub")],
)
@pytest.mark.slow
def test_inner_loops_are_vector_instructions(dtype, method, instruction):
    plan = plan_pooling(Volume.plain((256, 256, 256), np.dtype(dtype)), parsed(method, factor=2))
    (only_pass,) = PoolingStep(plan.operation).runner.passes
    machine = loading.target_machine()
    assembly = machine.emit_assembly(compiler.compile_standalone(only_pass.spec, machine).code)
    assert re.search(rf"\bv?{instruction}\b", assembly)
    assert "gather" not in assembly


@posix_only
@pytest.mark.slow
def test_a_child_forked_while_a_kernel_loads_can_load_its_own():
    script = """
import os, signal, threading
from poolcli.kernels.cpu import loading
started, forking = threading.Event(), threading.Event()
loading._load = lambda spec: (started.set(), forking.wait())
os.register_at_fork(before=forking.set)
threading.Thread(target=loading.kernel_for, args=["one"]).start()
started.wait()
if not (child := os.fork()):
    signal.alarm(20)
    loading.kernel_for("another")
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
