import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from poolcli.storage import disk, local
from tests.storage.support import unsupported

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.register_profile(
    "seeded", settings.get_profile("quick"), suppress_health_check=list(HealthCheck), print_blob=True
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=600, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

gc.set_threshold(50_000)  # Numba makes many objects, and with all the readers loaded a collection is slow.

ROOT = Path(__file__).parent.parent
TEST_DATA = Path(os.environ.get("POOLCLI_TEST_DATA", ROOT.parent / "shared"))


def _public(name):
    if not (TEST_DATA / name).is_dir():
        pytest.skip(f"no {name} folder in POOLCLI_TEST_DATA")
    return TEST_DATA / name


@pytest.fixture(scope="session")
def corpus():
    return _public("corpus")


@pytest.fixture(scope="session")
def samples():
    return _public("samples")


@pytest.fixture(scope="session")
def reference():
    return _public("reference")


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache():
    """Keep the tests' kernels out of the user's cache, but between runs and shared by all processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "POOLCLI_CACHE_DIR", os.environ.get("POOLCLI_CACHE_DIR", str(ROOT / "build" / "kernels"))
        )
        patch.delenv("POOLCLI_DEVICE", raising=False)
        yield


@pytest.fixture(params=["full", "plain renames", "bare"])
def file_system(request, monkeypatch):
    """As a local disk; as NFS; and as a file system with neither links nor locks."""
    if request.param != "full":
        monkeypatch.setattr(disk, "_rename", lambda *_: False)
    if request.param == "bare":
        monkeypatch.setattr(os, "link", unsupported)
        monkeypatch.setattr(local, "_lock", unsupported)
