"""Tensors, against PyTorch's own pooling and its checkers."""

import subprocess
import sys
import warnings
from fractions import Fraction

import numpy as np
import pytest

import poolcli
from poolcli import compat
from tests.command import posix_only

pytestmark = pytest.mark.slow

WINDOW = {"kernel": 3, "stride": 2, "padding": 1}
DIFFERENTIABLE = [
    ("max", WINDOW),
    ("min", {"factor": 1.5}),
    ("avg", WINDOW),
    ("avg", {"size": (7, 2), "region": {"y": slice(1, None)}}),
    ("sum", {"factor": Fraction(4, 3)}),
    ("nearest", {"factor": 2}),
    ("max", {"spacing": 1, "voxel_size": 2, "size": 5, "fill": 3}),
    ("avg", {"spacing": 1, "voxel_size": 2, "size": 5, "fill": 3}),
    ("lp", {"kernel": 2, "power": 3}),
]


@pytest.fixture(scope="module")
def torch():
    """Imported here, so that collecting the quick tests does not wait for it."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def with_gradient(function, x, upstream=None):
    x = x.detach().requires_grad_()
    y = function(x)
    y.backward(y.detach() if upstream is None else upstream)
    return y.detach(), x.grad


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 7, 8), (2, 3, 5, 6, 7), (1, 3, 1, 6, 7), (2, 3, 2, 2)], ids=str)
def test_values_gradients_and_indices_are_pytorchs_with_ties(torch, shape, channels_last):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)]
    layout = layout if channels_last else torch.contiguous_format
    x = torch.randint(0, 3, shape).float().contiguous(memory_format=layout)
    theirs = getattr(torch.nn.functional, f"max_pool{len(shape) - 2}d")
    ours = with_gradient(lambda x: poolcli.pool(x, "max", **WINDOW), x)
    torch.testing.assert_close(ours, with_gradient(lambda x: theirs(x, 3, 2, 1), x))
    y, indices = poolcli.pool(x, "max", return_indices=True, **WINDOW)
    torch.testing.assert_close((y, indices), theirs(x, 3, 2, 1, return_indices=True))
    assert all(each.is_contiguous(memory_format=layout) for each in (*ours, indices))
    unpool = getattr(torch.nn.functional, f"max_unpool{len(shape) - 2}d")
    for stated in (x.shape, x.shape[2:], list(shape)):
        assert torch.equal(poolcli.unpool(y, indices, stated), unpool(y, indices, 3, 2, 1, shape[2:]))


def test_the_axes_are_n_c_and_space_unless_an_option_says_otherwise(torch):
    x = torch.rand(4, 6, 8, 10)
    for options, shape in [
        ({"factor": 2}, (4, 6, 4, 5)),
        ({"factor": (2, 2, 2)}, (4, 3, 4, 5)),
        ({"factor": {"x": 2}}, (4, 6, 8, 5)),
        ({"factor": 2, "channel_axis": -1}, (2, 3, 4, 10)),
        ({"factor": 2, "axes": "nyxc"}, (4, 3, 4, 10)),
        ({"size": torch.Size([3, 3]), "preset": "torch"}, (4, 6, 3, 3)),
    ]:
        assert poolcli.pool(x, **options).shape == shape
    assert poolcli.pool(x[0], factor=np.int64(2)).shape == (3, 4, 5)
    torch.testing.assert_close(poolcli.pool(x, "avg", factor=2), torch.nn.functional.avg_pool2d(x, 2))


@pytest.mark.parametrize(("method", "options"), DIFFERENTIABLE, ids=str)
def test_gradcheck(torch, method, options):
    x = torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: poolcli.pool(x, method, **options), x)
    if method != "lp":
        assert torch.autograd.gradgradcheck(lambda x: poolcli.pool(x, method, **options), x)


def test_gradcheck_of_unpool_and_pool_backward(torch):
    x = torch.randn(1, 2, 5, 4, dtype=torch.float64)
    y, indices = poolcli.pool(x, return_indices=True, **WINDOW)
    assert len(indices[0, 0].unique()) < indices[0, 0].numel()
    assert torch.autograd.gradcheck(lambda y: poolcli.unpool(y, indices, x.shape), y.requires_grad_())
    assert torch.autograd.gradcheck(lambda y: poolcli.pool_backward(x, y, **WINDOW), y)


def test_opcheck(torch):
    from poolcli.adapters.torch.keywords import as_text

    x = torch.randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    y, indices = poolcli.pool(x.detach(), return_indices=True, **WINDOW)
    operators, text, y = torch.ops.poolcli, as_text(WINDOW), y.requires_grad_()
    for operator, arguments in [
        (operators.pool, (x, None, [], "avg", text)),
        (operators.pool, (x.detach().bfloat16()[:, 1:, ::2], None, [], "avg", as_text({"factor": 1.5}))),
        (operators.pool_with_indices, (x, None, [], "max", text)),
        (operators.pool_backward, (x.detach(), y, [], "avg", text)),
        (operators.backward_from_indices, (indices, y, [*x.shape], "max", text)),
        (operators.unpool, (indices, y, [5, 6], "max", "{}")),
        (operators.fractions, (indices[:, :1] % 3, None, [], None, as_text({"factor": 2, "values": [1, 2]}))),
    ]:
        torch.library.opcheck(operator.default, arguments)


def test_training_keeps_the_indices_and_not_x(torch):
    x = torch.randn(1, 2, 6, 6, requires_grad=True)
    hidden = x * 1
    y = poolcli.pool(hidden, "min", factor=2)
    expected = poolcli.pool_backward(hidden.detach(), torch.ones_like(y), "min", factor=2)
    hidden.detach().zero_()
    y.mul_(1).sum().backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("method", ["median", "mode"])
def test_a_missing_gradient_is_an_error_only_when_it_is_asked_for(torch, method):
    y = poolcli.pool(torch.rand(4, 4, requires_grad=True), method, factor=2)
    with pytest.raises(poolcli.DataError, match=f"{method} has no gradient"):
        y.sum().backward()


def test_bfloat16_is_rounded_once(torch):
    # The mean is just over halfway between two values, by less than float32 can tell.
    x = torch.tensor([4, 2**-6, 2**-30, 0], dtype=torch.bfloat16)
    for scale in (1, -1, 2.0**-100):
        assert poolcli.pool(x * scale, "avg", factor=4).item() == (1 + 2**-7) * scale
    assert poolcli.pool(x.float(), "avg", factor=4, dtype=torch.bfloat16).item() == 1 + 2**-7
    halves = torch.tensor([1, 1 + 2**-7, 1 + 2**-7, 1 + 2**-6, torch.inf, 0, torch.nan, 0]).bfloat16()
    expected = torch.tensor([1, 1 + 2**-6, torch.inf, torch.nan]).bfloat16()
    torch.testing.assert_close(
        poolcli.pool(halves, "avg", factor=2), expected, rtol=0, atol=0, equal_nan=True
    )
    assert poolcli.pool(torch.tensor([0.1, 3]).bfloat16(), "avg", factor=2, ignore=0.1).item() == 3
    with pytest.raises(poolcli.DataError, match="does not fit bfloat16"):
        poolcli.pool(torch.tensor([1e300], dtype=torch.float64), factor=1, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", ["max", "avg", "sum"])
def test_half_precision_trains(torch, name, method):
    x = torch.randn(1, 2, 6, 6).to(dtype := getattr(torch, name))
    y, gradient = with_gradient(lambda x: poolcli.pool(x, method, **WINDOW), x)
    exact = with_gradient(lambda x: poolcli.pool(x, method, **WINDOW), x.double(), y.double())
    assert (y.dtype, gradient.dtype) == (torch.float32 if method == "sum" else dtype, dtype)
    torch.testing.assert_close((y, gradient), (exact[0].to(y.dtype), exact[1].to(dtype)))


def test_compiled_code_serves_other_shapes(torch):
    def network(x, kernel):
        y = poolcli.pool(x.sin(), "max", kernel=kernel, stride=2, padding="same")
        y = poolcli.pool(y, "lp", kernel=(2, 2), power=2.5, dtype=torch.float32)
        y, indices = poolcli.pool(small := poolcli.pool(y, "avg", factor=2), factor=2, return_indices=True)
        return compat.AvgPool2d(1, channel_axis=1)(poolcli.unpool(y, indices, small.shape))

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(network, backend=backend, fullgraph=True, dynamic=True)
    for shape, kernel in [((2, 3, 30, 41), 3), ((4, 3, 38, 49), 3), ((4, 3, 38, 49), 4)]:
        x = torch.randn(shape)
        ours, eager = (with_gradient(lambda x, f=f, k=kernel: f(x, k), x) for f in (compiled, network))
        torch.testing.assert_close(ours, eager)
    assert len(graphs) == 2


def test_the_first_call_may_be_compiled():
    script = """
import poolcli, torch
halve = torch.compile(lambda x: poolcli.pool(x, "max", factor=2), backend="eager", fullgraph=True)
assert halve(torch.arange(4.0)).tolist() == [1, 3]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@posix_only
def test_forked_workers_pool_after_their_parent_has(torch):
    volumes = torch.rand(3, 1, 1, 128, 96, 96)

    def halve(batch):
        return poolcli.pool(batch[0], "avg", factor=2, threads=2)

    expected = [halve([each]) for each in volumes]
    loader = torch.utils.data.DataLoader(
        volumes, num_workers=2, collate_fn=halve, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), expected)


def test_threads_default_to_pytorchs(torch, monkeypatch):
    from poolcli.run import arrays

    used, run_together = [], arrays.run_together
    monkeypatch.setattr(arrays, "run_together", lambda *given: used.append(given[1]) or run_together(*given))
    x = torch.rand(1, 1, 256, 96, 96)
    for default, given in [(1, None), (3, None), (3, 2)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda default=default: default)
        poolcli.pool(x, "avg", factor=2, threads=given)
    assert used == [1, 3, 2]


def test_other_calls_give_tensors(torch):
    labels = torch.tensor([1, 1, 2, 0], dtype=torch.uint8)
    assert torch.equal(poolcli.fractions(labels, factor=2), torch.tensor([[1, 0], [0, 0.5]]))
    assert torch.equal(compat.AvgPool1d(2, 2, channel_axis=None)(labels), torch.tensor([1.0, 1.0]))
    x = torch.tensor([[0.0, 1], [1, 0]], requires_grad=True)
    compat.vl_nnpool(x, 2).backward()
    assert x.grad.tolist() == compat.vl_nnpool(x, 2, torch.ones(1, 1)).tolist() == [[0, 0], [1, 0]]
    assert poolcli.pool(torch.empty(2, 3, 9, 9, device="meta"), factor=2).shape == (2, 3, 5, 5)
    assert poolcli.pool(torch.tensor([1j, 3j]).conj(), "avg", factor=2).item() == -2j


@pytest.mark.parametrize("channel_axis", [-1, 1, None])
def test_a_layers_indices_count_over_the_whole_tensor(torch, channel_axis):
    x = torch.randn(2, 4, 5, 6, requires_grad=True)
    y, indices = compat.MaxPool2d(2, channel_axis=channel_axis, return_indices=True)(x)
    assert torch.equal(x.take(indices), y)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, x.take(indices))))


def test_errors_and_warnings_are_poolclis(torch):
    x = torch.zeros(4, dtype=torch.uint8)
    with pytest.raises(poolcli.UsageError, match=r"kernel=.* whole numbers"):
        poolcli.pool(x, kernel=2.0)
    with pytest.raises(TypeError, match="no keyword kernal"):
        poolcli.pool(x, kernal=2)
    with pytest.raises(poolcli.DataError, match="float8"):
        poolcli.pool(x.to(torch.float8_e5m2), kernel=2)
    with pytest.raises(poolcli.DataError, match="to_dense"):
        poolcli.pool(x.to_sparse(), kernel=2)
    with pytest.raises(poolcli.DataError, match="forward-mode"):
        torch.func.jvp(lambda x: poolcli.pool(x, kernel=2), (x.float(),), (x.float(),))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            poolcli.pool(x, kernel=2, ignore=-1)
    assert [(each.category, each.filename) for each in caught] == [(poolcli.PoolWarning, __file__)] * 2


@pytest.mark.parametrize("factor", [(1, 2, 2), {"y": 2, "x": 2}], ids=str)
def test_unpool_and_its_gradient_where_the_depth_is_kept(torch, factor):
    x, functional = torch.randn(2, 3, 4, 4, 4), torch.nn.functional

    def ours(x):
        return poolcli.unpool(*poolcli.pool(x, factor=factor, return_indices=True), x.shape)

    def theirs(x):
        return functional.max_unpool3d(*functional.max_pool3d(x, (1, 2, 2), return_indices=True), (1, 2, 2))

    torch.testing.assert_close(with_gradient(ours, x), with_gradient(theirs, x))
    with pytest.raises(poolcli.UsageError, match=r"the array's \.shape"):
        poolcli.unpool(x, x.long(), x)


@pytest.mark.parametrize("method", ["max", "avg"])
def test_an_empty_batch_gives_an_empty_batch(torch, method):
    x, theirs = torch.empty(0, 3, 7, 8), getattr(torch.nn.functional, f"{method}_pool2d")
    ours = with_gradient(lambda x: poolcli.pool(x, method, **WINDOW), x)
    torch.testing.assert_close(ours, with_gradient(lambda x: theirs(x, 3, 2, 1), x))
    for shape in (x.shape, x.shape[2:]):
        back = with_gradient(
            lambda x, s=shape: poolcli.unpool(*poolcli.pool(x, factor=2, return_indices=True), s), x
        )
        torch.testing.assert_close(back, (x, x))
    for shape in [(0, 8), (2, 3, 0, 8)]:
        with pytest.raises(poolcli.DataError, match="cannot be pooled"):
            poolcli.pool(torch.empty(shape), method, factor=2)
