"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "poolcli"
LAYERS = [
    *("_version", "errors", "keywords", "model", "storage", "options", "formats kernels", "plan"),
    *("preview report", "run", "adapters", "api", "compat", "cli", "__main__ __init__"),
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Wherever they stand in the file, so that a lazy one counts too."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for alias in node.names:
                names = (f"{node.module}.{alias.name}", node.module)
                found = (each for name in names for each in (name, f"{name}.__init__") if each in SOURCES)
                yield next(found, node.module)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {module: set(imports(module)) & set(SOURCES) for module in SOURCES}


def test_imports_point_one_way():
    for module, used in GRAPH.items():
        own = module.split(".")[1]
        for other in {name.split(".")[1] for name in used} - {own}:
            assert RANKS[other] < RANKS[own], f"{module} imports {other}"


def test_no_imports_go_round():
    assert len([*graphlib.TopologicalSorter(GRAPH).static_order()]) == len(SOURCES)


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (
            r"sys\.platform|os\.name\b|\b(fcntl|msvcrt)\b|os\.(pread|pwrite|uname|geteuid|statvfs|sync)|/proc/",
            "storage",
        ),
        (r"^\s*(import|from) (click|rich)\b", "cli"),
        (r"^\s*(import|from) (numba|llvmlite)\b", "kernels"),
        (
            r"poolcli\.formats\.(nifti|tiff|hdf5|zarr|mrc|nrrd|metaimage|mgh|mat|npy|npz)|\"\.?(nii|img|hdr|tif|h5|zarr|nifti)\"",
            "formats",
        ),
    ],
    ids=["the system", "the terminal", "the compiler", "formats by name"],
)
def test_only_one_package_knows(pattern, allowed):
    knowing = {
        module.split(".")[1] for module, text in SOURCES.items() if re.search(pattern, text, re.MULTILINE)
    }
    assert knowing == {allowed}
