#!/usr/bin/env bash
# Runs a Windows build of Python under Wine, with this checkout importable: tests/wine.sh -m pytest -x
# The first call sets it up under build/windows. PYTHON names the Linux Python whose pip fetches the packages.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in wine wineserver micromamba; do
    if ! command -v "$program" >/dev/null; then
        echo "$0: $program is not on the PATH. Install Wine (Debian: wine and wine64) and micromamba." >&2
        exit 1
    fi
done

home=$PWD/build/windows
packages=$home/python/Lib/site-packages
version=3.11 # Later ones do not start under Wine 8.

if ! cmp -s pyproject.toml "$home/pyproject.toml"; then
    rm -rf "$home/python"
    mkdir -p "$home"
    micromamba create --quiet --yes --prefix "$home/python" --platform win-64 --channel conda-forge "python=$version"
    "${PYTHON:-python3}" - >"$home/requirements.txt" <<'END'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
wanted = project["dependencies"].copy()
for extra in ("zarr", "cluster", "dev"):
    wanted += project["optional-dependencies"][extra]
print(*(each for each in wanted if not each.startswith(("poolcli", "build", "mypy", "ruff", "torch"))), sep="\n")
# pip judges markers by the system that it runs on, so it misses what only Windows needs.
print("colorama", "tzdata", sep="\n")
END
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --target "$packages" --platform win_amd64 \
        --python-version "$version" --only-binary :all: --requirement "$home/requirements.txt"
    echo ../../../../.. >"$packages/poolcli.pth"
    cp pyproject.toml "$home"
fi

unset PYTHONPATH
export WINEPREFIX=$home/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='winedbg.exe=d;mscoree=d;mshtml=d'
if [ ! -e "$WINEPREFIX/ready" ]; then
    wine winecfg -v win10 </dev/null >"$home/wine.log" 2>&1
    wineserver --wait
    touch "$WINEPREFIX/ready"
fi
# A program that starts while Wine's services are stopping waits five minutes for them, so they are kept up.
# They start here, or they would hold the pipe below open.
wineserver --persistent=60 </dev/null >/dev/null 2>&1 || true # It fails if it runs already.
wine cmd /c exit </dev/null >/dev/null 2>&1

# NumPy needs Microsoft's C library, which comes with Python, but Wine cannot make its prefix with that one.
WINEDLLOVERRIDES+=';ucrtbase=n'
# Under Wine, Python starts only if its standard streams are pipes.
true | wine "$home/python/python.exe" "$@" 2>&1 | cat
