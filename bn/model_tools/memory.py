"""Keep the batches, and a forward pass over their concatenation, within `max_bytes`."""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from bn.common.tensors import count_bytes, list_tensors, map_tensors
from bn.model_tools.batches import Batches
from bn.model_tools.hooks import HookedModel

INPUT_COPY_COUNT = 3  # the stored batches, their concatenation, and the copy that the model gets
WORKSPACE_FACTOR = 1.5  # for the buffers inside torch's kernels, and the allocator's overhead
MATRIX_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "bmm", "addmm", "baddbmm")}


def compute_budget(model: nn.Module, max_bytes: int) -> int:
    """Return what `sandbox_model`'s copy of the weights leaves of `max_bytes`, or else half."""
    if max_bytes < 0:
        raise ValueError(f"max_bytes must be 0 or more, got {max_bytes}.")
    return max(max_bytes - count_bytes([*model.parameters(), *model.buffers()]), max_bytes // 2)


class BatchStore(ExitStack):
    """Batches for repeated passes. Tensors beyond a quarter of `budget` go to temporary files."""

    def __init__(self, source: Batches, budget: int) -> None:
        super().__init__()
        self.budget, self.total_bytes = budget, 0
        self.is_in_memory = isinstance(source, list | tuple)  # then the store holds references
        self.entries: list[tuple[Any, Path | None]] = []

    @cached_property
    def directory(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory()))

    def append(self, batch: Any) -> None:
        self.total_bytes += count_bytes(batch)
        if self.is_in_memory or not self.entries or self.total_bytes <= self.budget // 4:
            self.entries.append((batch, None))
        else:
            path = self.directory / f"{len(self.entries)}.pt"
            torch.save(list_tensors(batch), path)
            self.entries.append((map_tensors(lambda _: torch.empty(0), batch), path))

    @property
    def first(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Any]:
        for batch, path in self.entries:
            yield load_batch(batch, path) if path else batch


def load_batch(template: Any, path: Path) -> Any:
    tensors = iter(torch.load(path, weights_only=False))  # the store's own file
    return map_tensors(lambda _: next(tensors), template)


class OperatorMode(TorchDispatchMode):
    """Sees each operator that this thread runs, also those inside `nn.MultiheadAttention`."""

    supports_higher_order_operators = True  # such as torch.cond
    suspend_all = staticmethod(_disable_current_modes)  # a mode adds 10 µs to each operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports the compiler

    @contextmanager
    def activate(self) -> Iterator[None]:
        # Under a function mode, attention avoids its fused operator, whose temporaries are hidden.
        with BaseTorchFunctionMode(), self:
            yield


class ActivationTracker(OperatorMode):
    """Records the peak size of the live tensors that are computed from `batch`.

    Others, such as a positional table or a standardized weight, do not grow with the batch.
    """

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary(dict.fromkeys(list_storages(batch), 0))
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(storage in self.sizes for storage in list_storages((args, kwargs))):
            for storage in list_storages(result):
                self.sizes.setdefault(storage, storage.nbytes())
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


class ProductGuard(OperatorMode):
    """Raises MemoryError before a matrix product takes more than a third of `budget`.

    Attention along axis 0 and a contrastive loss grow with the square of a concatenation's length,
    which `estimate_capacity` cannot foresee.
    """

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.max_bytes = budget // 3

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) in MATRIX_PRODUCTS:
            left, right = args[-2:]
            if math.prod(left.shape[:-1]) * right.shape[-1] * left.itemsize > self.max_bytes:
                raise MemoryError(f"A matrix product exceeds {self.max_bytes} bytes.")
        return func(*args, **kwargs or {})


def list_storages(tree: Any) -> list[torch.UntypedStorage]:
    storages = []
    for tensor in list_tensors(tree):
        with suppress(RuntimeError):  # sparse tensors and those inside torch.vmap have none
            storages.append(tensor.untyped_storage())
    return storages


def estimate_capacity(hooked: HookedModel, batch: Any, budget: int) -> float:
    """Return how many bytes of batches like `batch` one forward call can take within `budget`."""

    def measure_growth(sample: Any) -> float:
        tracker = ActivationTracker(sample)
        with tracker.activate():
            hooked.run(sample)
        return tracker.peak_bytes / max(count_bytes(sample), 1)

    growth = hooked.try_two_rows(measure_growth, batch)
    return budget / (INPUT_COPY_COUNT + WORKSPACE_FACTOR * growth)


def get_max_rows(budget: int) -> int:
    """Limit a concatenation, so that a few (N, N) matrices of pairwise distances fit."""
    return math.isqrt(budget // 16)
