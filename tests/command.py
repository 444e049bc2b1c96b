"""Runs the poolcli command: in this process where that shows enough, else as a process of its own."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile

import pytest
from click.testing import CliRunner

from poolcli.cli.commands import poolcli

EXECUTABLE = [sys.executable, "-m", "poolcli"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs what only Linux and macOS have")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="tests what only Windows does")


def _can_make_symlinks():
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        os.symlink("target", link := os.path.join(folder, "link"))
        return os.path.islink(link)
    return False


needs_symlinks = pytest.mark.skipif(
    not _can_make_symlinks(), reason="Wine makes no symbolic links, and Windows only with a privilege"
)


def skip_if_tensorstore_cannot_raise():
    if sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
        pytest.skip("under Wine, any exception in tensorstore's C++ code ends the process")


def invoke(*arguments, status=0, stdin=None, bugs=False):
    """The result, with `stdout` and `stderr`, once its exit status is checked."""
    result = CliRunner().invoke(poolcli, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert bugs or "internal error" not in result.stderr, result.stderr
    return result


def report(*arguments, status=0):
    """The one JSON report of a command."""
    return json.loads(invoke(*arguments, "--json", status=status).stdout)


def spawn(*arguments, status=0, **settings):
    """Like `invoke`, for a real process. `settings` go to subprocess.run."""
    result = subprocess.run(
        [*EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **settings
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
