"""Find running statistics that equal the moments of each layer's input over all the batches.

A layer's input depends on the statistics of the layers before it, so this is a fixed point. The
solver alternates two kinds of pass. An update pass estimates, and may be wrong. A verification
pass runs every batch with the statistics held fixed, and only its result is trusted.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bn.model_tools.batches import concatenate_batches, count_rows
from bn.model_tools.extrapolation import Extrapolation
from bn.model_tools.hooks import HookedModel, InputHook
from bn.model_tools.introspection import has_invalid_statistics, stack_statistics
from bn.model_tools.measurement import accumulate_moments, compute_moments, is_measurable
from bn.model_tools.memory import BatchStore, OperatorMode, ProductGuard, get_max_rows
from bn.model_tools.shortcuts import ConvolutionShortcuts, OverwrittenInputError
from bn.moments import Moments

type Totals = dict[_BatchNorm, Moments]  # in the order of the layers' first calls
type Calls = list[tuple[_BatchNorm, Moments]]
type CallsByLayer = defaultdict[_BatchNorm, deque[Moments]]

# A tolerance limits the root mean square, over a layer's channels, of the error in standard
# deviations. Half precision uses its machine epsilon.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4}
TF32_TOLERANCE = 1e-3  # cuDNN's convolutions round float32 inputs to 10 bits by default
WORST_CHANNEL_FACTOR = 5  # times the tolerance, for any single channel
NOISE_FACTOR = 4  # times the difference between two passes, for a model that is random
MAX_STALLED_ITERATIONS = 100
# An update pass ends once every layer has this many values per channel, or after this many batches.
UPDATE_VALUE_COUNT, UPDATE_BATCH_COUNT = 4096, 64


class Verification(NamedTuple):
    """What the layers received in a verification pass."""

    totals: Totals
    calls_by_batch: list[CallsByLayer]  # for the batches of an update pass


class Solver:
    """Sets the running statistics of `layers`, which are inside `sandbox_model`."""

    def __init__(
        self,
        hooked: HookedModel,
        layers: dict[_BatchNorm, str],
        batches: BatchStore,
        min_tolerance: float = 0.0,
        on_batch: Callable[[], object] = lambda: None,
    ) -> None:
        self.hooked, self.names, self.batches, self.on_batch = hooked, layers, batches, on_batch
        self.tolerances = dict.fromkeys(layers, min_tolerance)
        self.noise = dict.fromkeys(layers, 0.0)
        self.original_vars = {layer: stack_statistics(layer)[1].cpu().double() for layer in layers}

    @property
    def is_random(self) -> bool:
        return any(self.noise.values())

    def solve(self, capacity: float) -> Collection[_BatchNorm]:
        """Return the layers that ran, all verified. `capacity` bytes of batches fit in one call."""
        is_concatenated = self.update_concatenated(capacity)
        if not is_concatenated:
            self.update_pooled(self.batches)
        # Each iteration verifies at least one more layer, and after a concatenation all of them.
        # A stall means that the model is random, or that a layer's input depends on its output.
        expected_count = len(self.names) if is_concatenated else 0
        stall_count = count(1)
        while True:
            result = self.verify()
            verified = self.find_verified(result.totals)
            if len(verified) < min(expected_count, len(result.totals)):
                if next(stall_count) > MAX_STALLED_ITERATIONS:
                    raise self.make_convergence_error(list(result.totals)[len(verified)])
                was_random = self.is_random
                self.measure_noise(result.totals)
                if self.is_random and not was_random:
                    # The estimate may rest on one random draw, and yet be within the noise.
                    self.update(result, verified)
                    continue
                verified = self.find_verified(result.totals)
            if len(verified) == len(result.totals):
                return verified
            self.validate_input(list(result.totals)[len(verified)], result.totals)
            self.update(result, verified)
            expected_count = len(verified) + 1

    def update_concatenated(self, capacity: float) -> bool:
        """Estimate from all the batches in one call, which is exact for most models."""
        batches = self.batches
        is_small = batches.total_bytes <= capacity
        is_small = is_small and sum(map(count_rows, batches)) <= get_max_rows(batches.budget)
        if not is_small or len(batches) == 1:
            return False
        # The verification pass raises any error that is real.
        with suppress(Exception), ProductGuard(batches.budget).activate():
            batch = concatenate_batches(list(batches))
            with suppress(Exception, OverwrittenInputError), ConvolutionShortcuts().activate():
                self.update_pooled([batch])
                return True
            self.update_pooled([batch])  # in an except block, the traceback would hold activations
            return True
        return False

    def update_pooled(self, batches: Iterable[Any], verified: Collection[_BatchNorm] = ()) -> None:
        """Give each layer, just before it runs, the pooled moments of its calls in this pass."""
        totals: Totals = {}

        @OperatorMode.suspend_all()
        def update_layer(layer: _BatchNorm, x: Tensor) -> None:
            if layer not in verified and is_measurable(layer, x):
                accumulate_moments(totals, layer, compute_moments(x))
                self.store(layer, totals[layer])

        for index, batch in enumerate(batches):
            if is_update_complete(index, totals) and not self.is_random:
                break
            self.run_batch(batch, update_layer)

    def update(self, reference: Verification, verified: Collection[_BatchNorm]) -> None:
        """Estimate from `reference`, and from how the first batches' moments have moved since."""
        totals = {
            layer: total for layer, total in reference.totals.items() if layer not in verified
        }
        for layer, total in totals.items():
            self.store(layer, total)
        if self.is_random:  # a change between passes is then noise, so pool all the batches anew
            self.update_pooled(self.batches, verified)
            return
        extrapolations = {layer: Extrapolation(total, layer.eps) for layer, total in totals.items()}

        def update_layer(old_calls: CallsByLayer, layer: _BatchNorm, x: Tensor) -> None:
            if layer in extrapolations and old_calls[layer] and is_measurable(layer, x):
                old, new = old_calls[layer].popleft(), compute_moments(x)
                self.store(layer, extrapolations[layer].replace_call(old, new))

        for old_calls, batch in zip(reference.calls_by_batch, self.batches, strict=False):
            self.run_batch(batch, partial(update_layer, old_calls))

    def run_batch(self, batch: Any, hook: InputHook[Any]) -> None:
        self.hooked.run(batch, hook)
        self.on_batch()

    def verify(self) -> Verification:
        """Run every batch as the user would, and change nothing."""
        result = Verification({}, [])
        for index, batch in enumerate(self.batches):
            calls: CallsByLayer = defaultdict(deque)
            if not is_update_complete(index, result.totals):
                result.calls_by_batch.append(calls)
            for layer, moments in self.measure_batch(batch):
                accumulate_moments(result.totals, layer, moments)
                calls[layer].append(moments)
        return result

    def measure_batch(self, batch: Any) -> Calls:
        def measure_layer(layer: _BatchNorm, x: Tensor) -> Moments | None:
            self.tolerances[layer] = max(self.tolerances[layer], get_tolerance(x))
            return compute_moments(x) if is_measurable(layer, x) else None

        self.run_batch(batch, measure_layer)
        calls = [(layer, moments) for layer, moments in self.hooked.results if moments]
        self.hooked.results.clear()
        return pack_moments(calls)

    def measure_noise(self, totals: Totals) -> None:
        """Repeat a verification pass, and record by how much each layer's input differs."""
        repeated = self.verify().totals
        for layer in totals.keys() & repeated.keys():
            first, second = (self.compute_target(layer, t[layer]) for t in (totals, repeated))
            self.noise[layer] = max(self.noise[layer], compute_gap(layer, first, second))

    def find_verified(self, totals: Totals) -> list[_BatchNorm]:
        """Return the layers, up to the first that fails, whose statistics match their input."""

        def is_verified(layer: _BatchNorm) -> bool:
            stored = stack_statistics(layer).cpu().double()
            gap = compute_gap(layer, stored, self.compute_target(layer, totals[layer]))
            return gap <= self.tolerances[layer] + NOISE_FACTOR * self.noise[layer]

        return list(takewhile(is_verified, totals))

    def compute_target(self, layer: _BatchNorm, moments: Moments) -> Tensor:
        """Return the (2, C) statistics that `layer` must store for this input; NaN if n is 1."""
        if moments.n < 2:
            return torch.full((2, layer.num_features), torch.nan)
        # A constant channel says nothing about its scale, and a variance of 0 would multiply its
        # first other value by 1 / sqrt(eps). So it keeps its variance.
        rounding = min(1e-6, 8 * torch.finfo(get_dtype(layer)).eps) * moments.mean.abs()
        is_constant = moments.var.sqrt() <= rounding
        var = torch.where(is_constant, self.original_vars[layer], moments.unbiased_var)
        return torch.stack([moments.mean, var])

    def store(self, layer: _BatchNorm, moments: Moments) -> None:
        target = self.compute_target(layer, moments).to(get_dtype(layer))
        if target.isfinite().all():  # an overflow may be due to a layer that is not yet verified
            layer.get_buffer("running_mean").copy_(target[0])
            layer.get_buffer("running_var").copy_(target[1])

    def validate_input(self, layer: _BatchNorm, totals: Totals) -> None:
        """Raise if no statistics fit `layer`, although all the layers before it are verified."""
        name, moments, dtype = self.names[layer], totals[layer], get_dtype(layer)
        if moments.n < 2:
            raise ValueError(f"Layer {name!r} needs 2 or more values per channel. Add data.")
        if not moments.var.isfinite().all():
            raise ValueError(f"Layer {name!r} receives inf or NaN. Check the batches and weights.")
        if not self.compute_target(layer, moments).to(dtype).isfinite().all():
            raise ValueError(f"The variance at {name!r} is too large for {dtype}. Use float32.")

    def make_convergence_error(self, layer: _BatchNorm) -> RuntimeError:
        return RuntimeError(
            f"The statistics of {self.names[layer]!r} did not converge in "
            f"{MAX_STALLED_ITERATIONS} iterations, because its input depends on its own output. "
            "Give each use of that layer its own BatchNorm."
        )


def reset_invalid_statistics(layers: Collection[_BatchNorm]) -> None:
    """Reset the layers whose inf or NaN would spread to every later layer."""
    for layer in filter(has_invalid_statistics, layers):
        layer.reset_running_stats()


def pack_moments(calls: Calls) -> Calls:
    """Copy the moments into one tensor.

    They were allocated between activations. Kept as they are, they fragment the heap.
    """
    if not calls:
        return []
    table = torch.cat([torch.stack([moments.mean, moments.var]) for _, moments in calls], dim=1)
    columns = table.split([len(moments.mean) for _, moments in calls], dim=1)
    return [
        (layer, Moments(mean, var, moments.n))
        for (layer, moments), (mean, var) in zip(calls, columns, strict=True)
    ]


def is_update_complete(batch_count: int, totals: Totals) -> bool:
    value_count = min((moments.n for moments in totals.values()), default=0)
    return batch_count >= UPDATE_BATCH_COUNT or value_count >= UPDATE_VALUE_COUNT


def compute_gap(layer: _BatchNorm, actual: Tensor, expected: Tensor) -> float:
    """Return the error of the means and stds beyond rounding, in units of each channel's std."""
    scale = (expected[1] + layer.eps + 1e-30).sqrt()
    actual, expected = (torch.stack([mean, var.sqrt()]) for mean, var in (actual, expected))
    rounding = torch.finfo(get_dtype(layer)).eps * expected.abs()
    errors = ((actual - expected).abs() - rounding).clamp(min=0).sum(0) / scale
    return float(errors.square().mean().sqrt().maximum(errors.max() / WORST_CHANNEL_FACTOR))


def get_tolerance(x: Tensor) -> float:
    if x.is_cuda and x.dtype == torch.float32:
        return TF32_TOLERANCE
    return TOLERANCES.get(x.dtype) or (torch.finfo(x.dtype).eps if x.is_floating_point() else 0)


def get_dtype(layer: _BatchNorm) -> torch.dtype:
    return layer.get_buffer("running_var").dtype
