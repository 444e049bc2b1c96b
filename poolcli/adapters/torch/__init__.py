"""PyTorch tensors. Each task is a registered operator, so autograd, torch.compile and export can see it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from poolcli.adapters.torch import gradients
from poolcli.adapters.torch.computing import compute
from poolcli.adapters.torch.keywords import as_text
from poolcli.adapters.torch.shapes import fake
from poolcli.errors import DataError
from poolcli.model.arguments import parse_shape
from poolcli.run.arrays import as_array
from poolcli.run.calls import Outcome, Task

_NAMES: dict[Task, str] = {
    "pool": "pool",
    "indices": "pool_with_indices",
    "fractions": "fractions",
    "backward": "pool_backward",
    "saved backward": "backward_from_indices",
    "unpool": "unpool",
}
_LENGTHS = (int, torch.SymInt)
_ARGUMENTS = "(Tensor first, Tensor? second, SymInt[] shape, str? method, str keywords)"


def _register() -> torch.library.Library:
    """Not with custom_op, whose first call spends seconds on importing the compiler, in each worker."""
    library = torch.library.Library("poolcli", "DEF")
    for task, name in _NAMES.items():
        returns = "(Tensor, Tensor)" if task == "indices" else "Tensor"
        library.define(f"{name}{_ARGUMENTS} -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
        library.impl(name, partial(compute, task), "CompositeExplicitAutograd")
        torch.library.register_fake(f"poolcli::{name}", partial(fake, task), lib=library)
        torch.library.register_autograd(
            f"poolcli::{name}",
            partial(gradients.differentiate, task),
            setup_context=partial(gradients.save, task),
            lib=library,
        )
    return library


_library = _register()  # The operators last as long as it does.


def _as_tensor(given: Any) -> Any:
    if not isinstance(given, torch.Tensor):
        return torch.from_numpy(as_array(given).copy())
    if unpack_dual(given).tangent is not None:  # PyTorch would take an operator's tangent for 0.
        raise DataError("poolcli has no forward-mode derivatives. Use backward() or torch.autograd.grad.")
    return given


def run(task: Task, given: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    """torch.compile traces this. The operator issues the warnings, so that compiled code does too."""
    first, second = _as_tensor(given[0]), _as_tensor(given[1]) if len(given) > 1 else None
    method = method if method is None else str(method).lower()
    trains = first.requires_grad and torch.is_grad_enabled()
    saves_indices = task == "pool" and trains and method in ("max", "min")
    operator = getattr(torch.ops.poolcli, _NAMES["indices" if saves_indices else task]).default
    results = operator(first, second, [], method, as_text(keywords))
    return Outcome(results[:1] if saves_indices else results if task == "indices" else [results], ())


def unpool(y: Any, indices: Any, shape: Any, keywords: dict[str, Any]) -> Outcome:
    # Lengths may be symbolic while torch.compile traces this, so the operator checks plain ones.
    if not (isinstance(shape, (tuple, list)) and shape and all(type(each) in _LENGTHS for each in shape)):
        shape = parse_shape(shape, "shape")
    operator = torch.ops.poolcli.unpool.default
    return Outcome([operator(_as_tensor(indices), _as_tensor(y), [*shape], "max", as_text(keywords))], ())
