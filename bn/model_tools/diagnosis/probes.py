"""Experiments on a single batch, each of which answers one question about the model."""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from bn.common.tensors import list_tensors
from bn.model_tools.batches import Forward
from bn.model_tools.hooks import HookedModel
from bn.model_tools.introspection import find_batch_norms, stack_statistics
from bn.model_tools.model_state import sandbox_model

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
RANDOM_FUNCTION_PREFIXES = ("rand", "bernoulli", "dropout", "multinomial", "normal", "uniform")


class CallInspector(TorchFunctionMode):
    """Records the modules that apply dropout, and the outputs of layers that have a bias."""

    def __init__(self) -> None:
        super().__init__()
        self.call_stack = [""]
        self.dropout_callers: dict[str, None] = {}
        self.biased_outputs = weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_dropout = func in DROPOUTS and kwargs["training"] and kwargs["p"] > 0
        if is_dropout or (func is F.scaled_dot_product_attention and kwargs.get("dropout_p")):
            self.dropout_callers[self.call_stack[-1]] = None
        return func(*args, **kwargs)

    def enter_module(self, name: str, *_: Any) -> None:
        self.call_stack.append(name)

    def exit_module(self, module: nn.Module, _: Any, output: Any) -> None:
        self.call_stack.pop()
        if isinstance(module, nn.Linear | _ConvNd) and module.bias is not None:
            self.biased_outputs[id(output)] = output


def inspect_call(hooked: HookedModel, batch: Any) -> tuple[set[nn.Module], tuple[str, ...]]:
    """Return the layers whose input has a bias, and the callers of dropout in eval mode."""

    def inspect_sample(sample: Any) -> tuple[set[nn.Module], tuple[str, ...]]:
        with hooked.use_eval_mode(), CallInspector() as inspector:
            for name, module in hooked.root.named_modules():  # `hooked.run` removes these hooks
                module.register_forward_pre_hook(partial(inspector.enter_module, name))
                module.register_forward_hook(inspector.exit_module)
            hooked.run(sample, lambda _, x: id(x) in inspector.biased_outputs)
        biased_layers = {layer for layer, is_biased in hooked.results if is_biased}
        return biased_layers, tuple(inspector.dropout_callers)

    with suppress(Exception):  # such as a NaN in the statistics, which another rule reports
        return hooked.try_two_rows(inspect_sample, batch)
    return set(), ()


class RandomDrawDetector(TorchFunctionMode):
    """Detects a draw from torch's CPU generator by this thread, even one that changes no output."""

    has_drawn = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        state = torch.get_rng_state() if name.startswith(RANDOM_FUNCTION_PREFIXES) else None
        result = func(*args, **kwargs or {})
        self.has_drawn |= state is not None and not state.equal(torch.get_rng_state())
        return result


def is_random(hooked: HookedModel, batch: Any, first_output: list[Tensor]) -> bool:
    """Whether another call on `batch` draws random numbers, or differs from `first_output`."""
    with RandomDrawDetector() as detector:
        output = hooked.run(batch)
    return detector.has_drawn or not are_equal(first_output, output)


def is_recurrent(hooked: HookedModel, batch: Any, shared_layer: Any) -> bool:
    """Whether shifting the output of `shared_layer` changes the input of its own later calls."""

    def measure_inputs(shift: float) -> Tensor:
        def sum_input(layer: Any, x: Tensor) -> Tensor | None:
            return x.double().abs().sum() if layer is shared_layer else None

        with hooked.use_eval_mode():
            std = (shared_layer.running_var + shared_layer.eps).sqrt()
            # Assigned to the dict, so that it applies to a frozen layer and `hooked.run` undoes it.
            shared_layer._buffers["running_mean"] = shared_layer.running_mean - shift * std
            hooked.run(batch, sum_input)
        return torch.stack([total for _, total in hooked.results if total is not None])

    with suppress(Exception):
        first, repeated, shifted = map(measure_inputs, (0, 0, 10))
        noise = (repeated - first).abs().sum() + 1e-7 * first.sum()
        return bool((shifted - first).abs().sum() > 10 * noise)
    return True  # the shift changed the number of calls, or broke a later one


def run_training_step(
    model: nn.Module, batch: Any, forward: Forward | None
) -> tuple[list[nn.Module], tuple[str, ...]]:
    """Return the layers that update in backward, and the owners of buffers with a graph."""
    with sandbox_model(model), torch.enable_grad():
        model.train()
        layers = [layer for layer in find_batch_norms(model) if layer.running_mean is not None]
        graph_buffer_owners: list[str] = []
        updated_layers: list[nn.Module] = []
        hooked = HookedModel(model, [], forward)

        def run_step(sample: Any) -> None:
            output = hooked.call_forward(sample)
            graph_buffer_owners[:] = find_graph_buffers(model)
            before = [stack_statistics(layer) for layer in layers]
            run_backward(model, output)
            updated_layers[:] = [
                layer
                for layer, statistics in zip(layers, before, strict=True)
                if not are_equal([statistics], [stack_statistics(layer)])
            ]

        with suppress(Exception), hooked.enter_call():
            hooked.try_two_rows(run_step, batch)
            return updated_layers, tuple(graph_buffer_owners)
        run_step(batch)  # the gradient of torch.cond, for one, exists only through the compiler
    return updated_layers, tuple(graph_buffer_owners)


def run_backward(model: nn.Module, output: Any) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sums = [tensor.sum() for tensor in list_tensors(output) if tensor.requires_grad]
    if parameters and sums:
        try:  # `forward=` may run other modules, whose gradients must not change
            torch.autograd.backward(sums, inputs=parameters, retain_graph=True)
        except RuntimeError:  # reentrant checkpointing refuses `inputs`
            torch.autograd.backward(sums)


def find_graph_buffers(model: nn.Module) -> tuple[str, ...]:
    return get_owners(name for name, buffer in model.named_buffers() if buffer.grad_fn)


def get_owners(tensor_names: Iterable[str]) -> tuple[str, ...]:
    """Return the module's name for each name from `named_buffers()` or `named_parameters()`."""
    return tuple(name.rpartition(".")[0] for name in tensor_names)


def are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether the tensors are pairwise identical, with NaN equal to NaN."""
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True
