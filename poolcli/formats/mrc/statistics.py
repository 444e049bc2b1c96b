"""The header's minimum, maximum, mean and RMS deviation, from which viewers set their contrast."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from poolcli.formats.raw import RawSink, read_region
from poolcli.model.volume import Volume
from poolcli.storage.local import write_at

_PIECE_VOXELS = 2**16


def mark_undetermined(header: np.ndarray) -> None:
    header["dmin"], header["dmax"], header["dmean"], header["rms"] = 0, -1, -2, -1


class MeasuringSink(RawSink):
    """Measures the finished file in fixed pieces, so the result does not depend on how blocks were cut."""

    def __init__(self, path: Path, volume: Volume, header: np.ndarray, extended: bytes) -> None:
        super().__init__(path, volume, header.tobytes() + extended)
        self._path = path
        self._volume = volume
        self._header = header.copy()
        self._start = header.nbytes + len(extended)

    def finish(self) -> None:
        super().finish()
        if self._volume.dtype.kind != "c":
            with self._path.open("r+b", buffering=0) as file, np.errstate(all="ignore"):
                self._measure(file.fileno())
                write_at(file.fileno(), self._header.tobytes(), 0)

    def _measure(self, descriptor: int) -> None:
        total = math.prod(self._volume.shape)
        stored = np.empty(_PIECE_VOXELS, self._volume.dtype)
        wide = np.empty(_PIECE_VOXELS)
        low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
        for done in range(0, total, _PIECE_VOXELS):
            count = min(_PIECE_VOXELS, total - done)
            piece, values = stored[:count], wide[:count]
            read_region(descriptor, self._start, (total,), (slice(done, done + count),), piece, self._path)
            values[:] = piece
            piece_mean = float(values.mean())
            if not math.isfinite(piece_mean):
                return
            low, high = min(low, float(piece.min())), max(high, float(piece.max()))
            values -= piece_mean
            gap = piece_mean - mean
            squares += float(np.einsum("i,i", values, values)) + gap**2 * done * count / (done + count)
            mean += gap * count / (done + count)
        header = self._header
        header["dmin"], header["dmax"], header["dmean"] = low, high, mean
        # mrcfile checks the deviation in the data's own type, and fails a true one that this cannot resolve.
        rms = math.sqrt(squares / total)
        resolved = rms >= 1e-4 * abs(mean) and squares < 1e37 and stored.dtype != np.float16
        if resolved or stored.dtype.kind in "iu":
            header["rms"] = rms
