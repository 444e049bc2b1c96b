"""The peers in memory. Each gets its input ready in its own best layout, outside the timing, and all cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
import SimpleITK
import skimage.measure
import tensorstore
import tinybrain
import torch

from benchmarks.timing import CORES

THREADS = ThreadPoolExecutor(CORES)
SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(CORES)
torch.set_num_threads(CORES)


class Case(NamedTuple):
    dtype: str
    method: str
    kernel: tuple[int, int, int]
    stride: tuple[int, int, int]
    padding: int = 0
    shape: tuple[int, ...] = (256, 512, 512)
    """z,y,x; or n,z,y,x,c."""

    @property
    def options(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "stride": self.stride, "padding": self.padding}

    @property
    def is_block_reduction(self) -> bool:
        return self.kernel == self.stride and not self.padding and len(self.shape) == 3

    def __str__(self) -> str:
        kernel, stride = (
            "x".join(map(str, each[: 1 if len(set(each)) == 1 else 3])) for each in (self.kernel, self.stride)
        )
        text = f"{self.dtype} {self.method} {kernel}, stride {stride}" + f", pad {self.padding}" * bool(
            self.padding
        )
        return (
            text
            if self.shape == Case._field_defaults["shape"]
            else f"{text} ({'x'.join(map(str, self.shape))})"
        )


class Entry(NamedTuple):
    name: str
    call: Callable[[], Any]
    to_array: Callable[[Any], np.ndarray] = np.asarray


def _in_slabs(name: str, reduce: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> Iterator[Entry]:
    """A single-threaded library, as it is and with a slab a core. The slabs are not even joined."""
    yield Entry(name, lambda: reduce(x))
    yield Entry(f"{name} on threads", lambda: list(THREADS.map(reduce, np.split(x, CORES))), np.concatenate)


def _tinybrain(case: Case, x: np.ndarray) -> Iterator[Entry]:
    functions = {
        "avg": tinybrain.downsample_with_averaging,
        "max": tinybrain.downsample_with_max_pooling,
        "mode": tinybrain.downsample_segmentation,
    }
    if case.is_block_reduction and case.method in functions and len(x) % (CORES * case.kernel[0]) == 0:
        yield from _in_slabs(
            "tinybrain", lambda slab: functions[case.method](slab.T, case.kernel[::-1])[0].T, x
        )


def _scikit_image(case: Case, x: np.ndarray) -> Iterator[Entry]:
    functions = {"avg": np.mean, "max": np.max}
    if case.is_block_reduction and case.method in functions and len(x) % (CORES * case.kernel[0]) == 0:
        yield from _in_slabs(
            "scikit-image",
            lambda slab: skimage.measure.block_reduce(slab, case.kernel, functions[case.method]),
            x,
        )


def _simple_itk(case: Case, x: np.ndarray) -> Iterator[Entry]:
    if case.is_block_reduction and case.method == "avg":
        image = SimpleITK.GetImageFromArray(x)
        yield Entry(
            "SimpleITK", lambda: SimpleITK.BinShrink(image, case.kernel[::-1]), SimpleITK.GetArrayFromImage
        )


def resized_by_opencv(x: np.ndarray, size: Sequence[int]) -> Iterator[Entry]:
    """Planes first, then across them; on OpenCV's own threads, and with a share of the work on each of ours."""
    depth, height, width = size
    across = cv2.INTER_AREA if depth < len(x) else cv2.INTER_LINEAR

    def resize(source: np.ndarray, target: np.ndarray, interpolation: int = cv2.INTER_AREA) -> None:
        cv2.resize(source, target.shape[::-1], target, interpolation=interpolation)

    def resize_planes(slab: np.ndarray, target: np.ndarray) -> None:
        if slab.shape[1] % height == 0:  # No window spans two planes, so one call serves them all.
            resize(slab.reshape(-1, slab.shape[2]), target.reshape(-1, width))
        else:
            for pair in zip(slab, target, strict=True):
                resize(*pair)

    def call(shares: int) -> np.ndarray:
        cv2.setNumThreads(CORES // shares)
        planes = np.empty((len(x), height, width), x.dtype)
        list(THREADS.map(resize_planes, np.array_split(x, shares), np.array_split(planes, shares)))
        if depth == len(x):
            return planes
        out = np.empty(size, x.dtype)
        columns = (np.array_split(each.reshape(len(each), -1), shares, axis=1) for each in (planes, out))
        list(THREADS.map(resize, *columns, [across] * shares))
        return out

    yield Entry("OpenCV", lambda: call(1))
    yield Entry("OpenCV on threads", lambda: call(CORES))


def _opencv(case: Case, x: np.ndarray) -> Iterator[Entry]:
    if case.is_block_reduction and case.method == "avg":
        yield from resized_by_opencv(x, np.floor_divide(x.shape, case.kernel).tolist())


def _tensorstore(case: Case, x: np.ndarray) -> Iterator[Entry]:
    def reduce(slab: np.ndarray) -> np.ndarray:
        view = tensorstore.array(slab, copy=False, write=False)
        return tensorstore.downsample(view, case.kernel, case.method.replace("avg", "mean")).read().result()

    if case.is_block_reduction and len(x) % (CORES * case.kernel[0]) == 0:
        yield from _in_slabs("tensorstore", reduce, x)


def _channels_first(x: np.ndarray, slabs: int = 1) -> np.ndarray:
    """As n,c,z,y,x. The frameworks share out channels, so a volume's independent slabs are given as such."""
    return (
        x.reshape(1, slabs, -1, *x.shape[1:]) if x.ndim == 3 else np.ascontiguousarray(np.moveaxis(x, -1, 1))
    )


def _restorer(x: np.ndarray) -> Callable[[Any], np.ndarray]:
    return lambda y: (
        np.asarray(y).reshape(-1, *y.shape[3:]) if x.ndim == 3 else np.moveaxis(np.asarray(y), 1, -1)
    )


def _slab_counts(case: Case) -> set[int]:
    return {1, CORES} if case.is_block_reduction and case.shape[0] % (CORES * case.kernel[0]) == 0 else {1}


def _onnx_runtime(case: Case, x: np.ndarray) -> Iterator[Entry]:
    helper, kind = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    window = {"kernel_shape": case.kernel, "strides": case.stride, "pads": [case.padding] * 6}
    for slabs in _slab_counts(case) if case.method in ("avg", "max") else ():
        feed = _channels_first(x, slabs)
        nodes = [
            helper.make_node(
                "Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT
            ),  # Removed if it does nothing.
            helper.make_node(
                {"avg": "AveragePool", "max": "MaxPool"}[case.method], ["floats"], ["y"], **window
            ),
        ]
        ends = (
            [helper.make_tensor_value_info("x", kind, feed.shape)],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        )
        model = helper.make_model(
            helper.make_graph(nodes, "pool", *ends), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
        )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = CORES
        settings.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # Or it slows whoever runs next.
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )
        name = "ONNX Runtime" + " in slabs" * (slabs > 1)
        yield Entry(name, lambda session=session, feed=feed: session.run(None, {"x": feed})[0], _restorer(x))


def _pytorch(case: Case, x: np.ndarray) -> Iterator[Entry]:
    functions = {"avg": torch.nn.functional.avg_pool3d, "max": torch.nn.functional.max_pool3d}
    if case.method not in functions:
        return
    tensors = {"PyTorch": torch.from_numpy(_channels_first(x, max(_slab_counts(case))))}
    if x.ndim == 5:
        tensors["PyTorch channels last"] = torch.from_numpy(x).movedim(-1, 1)
    for name, tensor in tensors.items():
        yield Entry(
            name,
            lambda tensor=tensor: functions[case.method](
                tensor.float(), case.kernel, case.stride, case.padding
            ),
            _restorer(x),
        )


def entries(case: Case, x: np.ndarray) -> list[Entry]:
    peers = (_tinybrain, _opencv, _simple_itk, _onnx_runtime, _tensorstore, _pytorch, _scikit_image)
    return [entry for peer in peers for entry in peer(case, x)]


def physical_limit(x: np.ndarray, output_bytes: int) -> Callable[[], np.ndarray]:
    """All cores read the input once, and fill a new output."""
    words = np.array_split(x.reshape(-1).view("u8"), CORES)

    def touch(part: np.ndarray, out: np.ndarray) -> None:
        out.fill(part.max() & 1)

    def call() -> np.ndarray:
        out = np.empty(output_bytes, "u1")
        list(THREADS.map(touch, words, np.array_split(out, CORES)))
        return out

    return call
