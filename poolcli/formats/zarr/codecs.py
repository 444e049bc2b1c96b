"""Compressors, as Zarr v2 and v3 spell them."""

from __future__ import annotations

from dataclasses import dataclass

from poolcli.formats.base import Target
from poolcli.formats.fitting import choose_compression
from poolcli.formats.zarr.nodes import Json, Node

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


@dataclass(frozen=True)
class Codec:
    name: str
    level: int = 1
    blosc_name: str = "lz4"
    shuffle: str = "shuffle"
    crc: bool = False
    """A checksum follows each chunk, which only version 3 allows."""

    def as_v2(self) -> Json:
        if self.name != "blosc":
            return {"id": self.name, "level": self.level}
        return {"id": "blosc", **self._blosc_settings(), "shuffle": _SHUFFLES.index(self.shuffle)}

    def as_v3(self, itemsize: int) -> list[Json]:
        return [self._v3_compressor(itemsize), *([{"name": "crc32c"}] if self.crc else [])]

    def _v3_compressor(self, itemsize: int) -> Json:
        if self.name == "blosc":
            settings = {**self._blosc_settings(), "shuffle": self.shuffle, "typesize": itemsize}
            return {"name": "blosc", "configuration": settings}
        if self.name == "zstd":
            return {"name": "zstd", "configuration": {"level": self.level, "checksum": True}}
        # Version 3 has neither zlib nor bz2.
        return {"name": "gzip", "configuration": {"level": self.level if self.level >= 0 else 6}}

    def _blosc_settings(self) -> Json:
        return {"cname": self.blosc_name, "clevel": self.level, "blocksize": 0}


# Several times as fast as zstd both ways. Blosc has no checksum of its own.
_DEFAULT = Codec("blosc", level=5, crc=True)
READABLE = ("blosc", "zstd", "gzip", "zlib", "bz2")
_REARRANGING = ("bytes", "transpose", "crc32c")


def codec_steps(node: Node) -> list[tuple[str, Json]]:
    """The name and settings of each step that an array's chunks go through, apart from sharding."""
    if node.zarr_format == 2:
        steps = [*(node.array.get("filters") or ()), node.array.get("compressor")]
        return [(step["id"], step) for step in steps if step]
    return _v3_steps(node.array["codecs"])


def _v3_steps(codecs: list[Json | str]) -> list[tuple[str, Json]]:
    steps: list[tuple[str, Json]] = []
    for codec in codecs:
        name, settings = (
            (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration"))
        )
        settings = settings or {}
        steps += _v3_steps(settings["codecs"]) if name == "sharding_indexed" else [(name, settings)]
    return steps


def unreadable_codecs(node: Node) -> list[str]:
    return [name for name, _ in codec_steps(node) if name not in READABLE + _REARRANGING]


def codec_of(node: Node) -> Codec | None:
    steps = codec_steps(node)
    crc = any(name == "crc32c" for name, _ in steps)
    for name, settings in steps:
        if name == "blosc":
            shuffle = settings.get("shuffle", 1)
            if shuffle not in _SHUFFLES:
                shuffle = _SHUFFLES[abs(shuffle)]  # -1 leaves the choice to the writer.
            return Codec(name, settings.get("clevel", 5), settings.get("cname", "lz4"), shuffle, crc)
        if name in READABLE:
            return Codec(name, settings.get("level", 1), crc=crc)
    return None


def choose_codec(target: Target, inherited: Codec | None) -> Codec | None:
    name = choose_compression(target, ("gzip", "zstd"))
    if name is None:
        return None if target.compress or target.same_format else _DEFAULT
    if target.compress is None and inherited and inherited.name == name:
        return inherited
    return _DEFAULT if name == "blosc" else Codec(name)
