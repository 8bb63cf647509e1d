"""Measure the moments of a layer's input, and pool them over calls."""

from typing import Any

import torch
from torch import Tensor

from bn.moments import Moments, merge_moments

CHUNK_BYTES = 4 * 2**20  # a centered copy of this size stays in the CPU's cache
MIN_INNER_LENGTH = 16  # a sum along a shorter last axis is slow
# torch's kernel is quick from 32 rows. It adds them in sequence, so the mean of 64 rows can be
# off by 2e-6 of itself. These limits keep that within a fifth of the solver's tolerance.
KERNEL_ROW_COUNTS, MAX_MEAN_OVER_STD = range(64, 31, -1), 10


def add_moments(total: Moments | None, moments: Moments) -> Moments:
    return moments if total is None else merge_moments([total, moments])


def accumulate_moments[Key](totals: dict[Key, Moments], key: Key, moments: Moments) -> None:
    totals[key] = add_moments(totals.get(key), moments)


def is_measurable(layer: Any, x: Tensor) -> bool:
    """Whether `x` is not empty and has the layer's channels. If not, the layer itself reacts."""
    return x.shape[1:2] == (layer.num_features,) and x.numel() > 0


def compute_moments(x: Tensor) -> Moments:
    """Return the moments of a non-empty (N, C, ...) input, in float64 on the CPU.

    On the CPU, `torch.var_mean` over these axes takes several times as long.
    """
    x = x.detach().reshape(*x.shape[:2], -1)
    if x.stride(1) == 1:  # as in channels_last, where each pixel can be a row
        x = x.transpose(1, 2).reshape(-1, x.shape[1], 1)
    row_count = find_kernel_row_count(len(x))
    if row_count and x.is_cpu and x.dtype == torch.float32:
        moments = compute_column_moments(x, row_count)
        if (moments.mean.abs() <= MAX_MEAN_OVER_STD * moments.var.sqrt()).all():
            return moments
    return compute_centered_moments(x)


def find_kernel_row_count(length: int) -> int | None:
    return next((count for count in KERNEL_ROW_COUNTS if length % count == 0), None)


def compute_column_moments(x: Tensor, row_count: int) -> Moments:
    """Measure an (N, C, L) input as a matrix with torch's own kernel, and pool its columns."""
    columns = torch.batch_norm_update_stats(x.reshape(row_count, -1), None, None, 0.0)
    means, within_var = (values.view(-1, *x.shape[1:]) for values in columns)
    mean = means.mean((0, 2), keepdim=True)
    between_var = means.sub_(mean).square_()
    var = within_var.add_(between_var).mean((0, 2))
    return Moments(mean.view(-1).double(), var.double(), len(x) * x.shape[2])


def compute_centered_moments(x: Tensor) -> Moments:
    """Measure an (N, C, L) input accurately, however far its mean is from zero."""
    channel_count, n = x.shape[1], len(x) * x.shape[2]
    dtype = torch.promote_types(x.dtype, torch.float32)

    def sum_by_channel(values: Tensor) -> Tensor:
        first_axis, second_axis = (2, 0) if x.shape[2] >= MIN_INNER_LENGTH else (0, 1)
        return values.sum(first_axis, dtype=dtype).sum(second_axis)

    # The mean of an eighth of the rows is near enough that squares around it lose no digits.
    sample = x[: len(x) // 8 + 1]
    origin = sum_by_channel(sample) / (len(sample) * x.shape[2])
    sums = [origin]
    for chunk in x.split(max(len(x) * CHUNK_BYTES // x.nbytes, 1)):
        deviations = chunk - origin[:, None]
        sums += sum_by_channel(deviations), sum_by_channel(deviations.square_())
    table = torch.stack(sums).cpu().double()
    offset, mean_square = table[1:].view(-1, 2, channel_count).sum(0) / n
    return Moments(table[0] + offset, (mean_square - offset * offset).clamp_(min=0), n)
