"""The `poolcli` command's entry point."""

import gc
import os
import sys


def main() -> None:
    # poolcli multiplies no large matrices, and BLAS's idle threads only slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Numba and nibabel load SciPy where it is installed, for features that poolcli does not use.
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]
    gc.disable()  # Importing makes many objects and no garbage.
    try:
        from poolcli.cli.process import run
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    gc.freeze()
    gc.enable()
    run()


if __name__ == "__main__":
    main()
