"""Shortcuts for the concatenated estimate, whose result a verification pass then checks."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bn.common.tensors import list_tensors
from bn.model_tools.memory import OperatorMode

aten = torch.ops.aten


class OverwrittenInputError(BaseException):
    """The model read a BatchNorm's input again. A model's `except Exception` must not catch it."""


class ConvolutionShortcuts(OperatorMode):
    """Runs each convolution in its faster layout, and lets an eval-mode BatchNorm overwrite it.

    On the CPU, the page faults of a large new tensor cost more than normalizing it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_overwritten = WeakIdKeyDictionary()  # for each live output of a convolution

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(self.is_overwritten.get(x) for x in list_tensors(args)):
            raise OverwrittenInputError
        if func is aten.convolution.default:
            result = func(convert_layout(*args[:2]), *args[1:])
            self.is_overwritten[result] = False
            return result
        if func is aten.native_batch_norm.default:
            x, *_, training, _, _ = args
            if x in self.is_overwritten and not training and not x.requires_grad:
                self.is_overwritten[x] = True
                statistics = {"save_mean": x.new_empty(0), "save_invstd": x.new_empty(0)}
                return aten.native_batch_norm.out(*args, out=x.detach(), **statistics)
        if func is aten.view.default:
            with suppress(RuntimeError):
                return func(*args)
            return func(args[0].contiguous(), args[1])  # the layout that the model expects
        return func(*args, **kwargs or {})


def convert_layout(x: Tensor, weight: Tensor) -> Tensor:
    """On the CPU, channels_last saves a 2-D convolution two copies."""
    if not x.is_cpu or x.dim() != 4:
        return x
    # It is slower, though, on a feature map that is hardly larger than the kernel.
    is_small = max(x.shape[2:]) <= max(weight.shape[2:]) + 1
    return x.contiguous(memory_format=torch.contiguous_format if is_small else torch.channels_last)
