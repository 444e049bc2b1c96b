"""Arrays that are already on the GPU."""

import numpy as np
import pytest

import poolcli
from poolcli.kernels.cuda import libraries, steps
from poolcli.kernels.cuda.gpu import open_gpu
from poolcli.run import device_arrays
from tests import oracle
from tests.kernels.cuda.support import needs_gpu
from tests.strategies import voxels

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.swapaxes(0, 2),
    "strided": lambda x: x[1:, ::2, 2:7],
    "reversed": lambda x: x[::-1, :, ::-1],
}
OPTIONS = {"kernel": 3, "stride": 2, "padding": 1}


class Mirrored:
    """A copy of a host array's memory on the GPU, real or simulated, seen through a view of that array."""

    def __init__(self, host, view=VIEWS["dense"]):
        self._bytes, self._view, gpu = host.reshape(-1).view("u1"), view(host), open_gpu()
        with gpu:
            self._address = gpu.allocate(host.nbytes)
            gpu.upload(self._address, self._bytes, 1)
            gpu.synchronize(1)
        start = self._address + self._view.ctypes.data - host.ctypes.data
        self.__cuda_array_interface__ = self._view.__array_interface__ | {"data": (start, False)}

    def get(self):
        gpu = open_gpu()
        with gpu:
            gpu.download(self._bytes, self._address, 1)
            gpu.synchronize(1)
        return self._view


class MirroredLibrary(libraries.Library):
    def empty(self, layout, like, stream):
        strides = [pitch * layout.dtype.itemsize for pitch in layout.pitches]
        array = Mirrored(
            np.ones(layout.shape, layout.dtype),
            lambda host: np.ndarray(host.shape, host.dtype, host, 0, strides),
        )
        return array, array.__cuda_array_interface__["data"][0]


@pytest.fixture
def mirrored(monkeypatch):
    library = MirroredLibrary()
    monkeypatch.setattr(device_arrays, "library_of", lambda kind: library)
    device_arrays._prepare.cache_clear()


def check(x, on_device, upload, download):
    windows = [oracle.sliding(length, 3, 2, padding=(1, 1)) for length in x.shape]
    pooled = poolcli.pool(on_device, "avg", **OPTIONS)
    assert type(pooled) is type(on_device)
    oracle.assert_matches(download(pooled), oracle.pool(x, windows, "avg"))
    dzdy = voxels(download(pooled).shape, "f8", 1, "tame")
    dzdx = download(poolcli.pool_backward(on_device, upload(dzdy), "max", **OPTIONS))
    np.testing.assert_allclose(dzdx, oracle.backward(x, dzdy, windows, "max"), atol=1e-12)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_are_honoured(mirrored, view):
    x = voxels((5, 6, 8), "f4", 0, "ties")
    check(view(x), Mirrored(x, view), Mirrored, Mirrored.get)


def test_a_large_workspace_is_used_in_turns(mirrored, monkeypatch):
    monkeypatch.setattr(steps, "WORKSPACE_BYTES", 512)
    monkeypatch.setattr(steps, "_LEAST_WINDOWS", 1)
    x = voxels((9, 10, 11), "f4", 0, "ties")
    check(x[::-1, :, ::-1], Mirrored(x, VIEWS["reversed"]), Mirrored, Mirrored.get)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("method", ["avg", "max"])
@pytest.mark.parametrize(
    "options",
    [
        {"factor": 1.5, "region": "z=1:4,x=2:5"},
        {"spacing": 2, "voxel_size": (3, 2, 1), "size": (7, 2, 3), "fill": -7, "region": "y=1:"},
    ],
)
def test_regions_crops_and_padding(mirrored, view, method, options):
    x, options = voxels((5, 6, 8), "f4", 0, "ties"), options | {"axes": "zyx"}
    expected = poolcli.pool(view(x), method, device="cuda", **options)
    np.testing.assert_array_equal(poolcli.pool(Mirrored(x, view), method, **options).get(), expected)
    dzdy = voxels(expected.shape, "f8", 1, "tame")
    np.testing.assert_allclose(
        poolcli.pool_backward(Mirrored(x, view), Mirrored(dzdy), method, **options).get(),
        poolcli.pool_backward(view(x), dzdy, method, device="cuda", **options),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("dtype", "fill"), [("?", 1), ("u8", 2**64 - 1), ("f2", np.nan), ("c8", -3), ("c16", 0.5)]
)
def test_any_type_is_padded(mirrored, dtype, fill):
    x = np.array([0, 1], dtype)
    result = poolcli.pool(Mirrored(x), "nearest", spacing=1, voxel_size=1, size=4, fill=fill).get()
    np.testing.assert_array_equal(result, np.array([fill, 0, 1, fill], dtype), strict=True)


def test_a_repeated_call_is_planned_once_and_never_mistaken_for_another(mirrored):
    x, kernel = np.arange(6, dtype="f4"), [2]
    assert poolcli.pool(Mirrored(x), factor=kernel).get().tolist() == [1, 3, 5]
    assert poolcli.pool(Mirrored(-x), factor=kernel).get().tolist() == [0, -2, -4]
    assert device_arrays._prepare.cache_info().misses == 1
    assert poolcli.pool(Mirrored(x), kernel=kernel).get().tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(poolcli.UsageError, match="whole numbers"):
        poolcli.pool(Mirrored(x), kernel=[2.0])
    kernel[0] = 3
    assert poolcli.pool(Mirrored(x), factor=kernel).get().tolist() == [2, 5]
    assert poolcli.pool(Mirrored(x), "min", factor=kernel).get().tolist() == [0, 3]
    assert poolcli.pool(Mirrored(x, lambda x: x[::-1]), factor=kernel).get().tolist() == [5, 2]
    for size in (2, 3):
        assert poolcli.pool(Mirrored(x), factor=(size for _ in "x")).get()[0] == size - 1
    same = Mirrored(x)
    assert poolcli.pool(same, "sum", kernel=3, padding=1).get().tolist() == [1, 3, 6, 9, 12, 9]
    assert poolcli.pool_backward(same, same, "max", kernel=3, padding=1).get().tolist() == [0, 0, 1, 2, 3, 9]
    assert poolcli.pool(same, "max", kernel=3, padding=1).get().tolist() == [1, 2, 3, 4, 5, 5]


def test_refusals(mirrored):
    x = np.full(4, 300, "i4")
    with pytest.raises(poolcli.UsageError, match="on the GPU, but device='cpu'"):
        poolcli.pool(Mirrored(x), factor=2, device="cpu")
    with pytest.raises(poolcli.UsageError, match="the other is not"):
        poolcli.pool_backward(x, Mirrored(x[:2]), factor=2)
    with pytest.raises(poolcli.DataError, match="300 does not fit uint8"):
        poolcli.pool(Mirrored(x), factor=2, dtype="uint8")
    with pytest.raises(poolcli.DataError, match="300 does not fit uint8"):
        poolcli.pool(Mirrored(x), spacing=1, voxel_size=2, size=4, dtype="uint8")
    with pytest.raises(poolcli.UsageError, match="Copy it to the host"):
        poolcli.fractions(Mirrored(x), factor=2)
    with pytest.raises(poolcli.DataError, match="native byte order"):
        poolcli.pool(Mirrored(x.astype(">i4")), factor=2)


@needs_gpu
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_cupy(view):
    cupy, x = pytest.importorskip("cupy"), voxels((5, 6, 8), "f4", 0, "ties")
    check(view(x), view(cupy.asarray(x)), cupy.asarray, cupy.asnumpy)


@needs_gpu
@pytest.mark.parametrize("name", ["dense", "transposed", "strided"])
def test_torch(name):
    torch, x = pytest.importorskip("torch"), voxels((5, 6, 8), "f4", 0, "ties")
    on_device = VIEWS[name](torch.tensor(x).cuda())
    check(VIEWS[name](x), on_device, lambda host: torch.tensor(host).cuda(), lambda y: y.cpu().numpy())


@needs_gpu
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize(("method", "gradient"), [("max", [0, 1, 0, 1]), ("avg", [0.5] * 4)])
def test_a_tensor_trains(name, method, gradient):
    torch = pytest.importorskip("torch")
    x = torch.arange(4, dtype=getattr(torch, name), device="cuda").requires_grad_()
    y = poolcli.pool(x, method, factor=2)
    y.sum().backward()
    assert (y.dtype, y.is_cuda, x.grad.tolist()) == (x.dtype, True, gradient)
    with pytest.raises(poolcli.UsageError, match="the other is not"):
        poolcli.pool_backward(x, y.cpu(), "max", factor=2)


@needs_gpu
def test_numba():
    from numba import cuda

    x = np.asfortranarray(voxels((5, 6, 8), "f4", 0, "ties"))
    check(x, cuda.to_device(x), cuda.to_device, lambda y: y.copy_to_host())


@needs_gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_kernels_follow_the_work_on_the_current_stream(name):
    library = pytest.importorskip(name)
    if name == "torch":
        x, stream = library.zeros(256, 512, 512, device="cuda"), library.cuda.Stream()
    else:
        x, stream = library.zeros((256, 512, 512), "f4"), library.cuda.Stream(non_blocking=True)
    assert float(poolcli.pool(x, "min", factor=2).max()) == 0  # Compiled, and nothing is pending.
    with stream:
        for _ in range(200):
            x += 1
        assert float(poolcli.pool(x, "min", factor=2).min()) == 200


@needs_gpu
def test_more_than_2_to_the_31_voxels():
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB on the GPU")
    x = torch.randint(0, 255, (2100, 1024, 1024), dtype=torch.uint8, device="cuda")
    expected = x.view(1050, 2, 512, 2, 512, 2).amax((1, 3, 5))
    assert torch.equal(poolcli.pool(x, "max", factor=2), expected)
