"""Run a model with forward hooks that observe the inputs of its BatchNorm layers."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bn.common.execution import get_device
from bn.common.tensors import list_tensors, map_tensors
from bn.layers import BatchNorm
from bn.model_tools.batches import Forward, call_with_batch, copy_batch
from bn.model_tools.introspection import unwrap_model
from bn.model_tools.model_state import AttributeSnapshot

type InputHook[Result] = Callable[[Any, Tensor], Result]  # (layer, its input)


class HookedModel:
    """Calls a model on batches, each time from the attributes and modes that it has now.

    Create it inside `sandbox_model`, which removes its hooks.
    """

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], forward: Forward | None):
        self.root = model
        self.model = unwrap_model(model)  # each replica would receive only a shard of a batch
        self.device, self.forward = get_device(model), forward or call_with_batch
        self.hook: InputHook[Any] | None = None
        self.results: list[tuple[Any, Any]] = []
        self.active_layer: nn.Module | None = None  # after an exception: the layer that raised it
        self.delegating_layers: set[nn.Module] = set()  # they call `super().forward`
        self.needs_warm_up = False
        for layer in layers:
            layer.register_forward_pre_hook(self.enter_layer, with_kwargs=True)
            layer.register_forward_hook(self.exit_layer, prepend=True)
            if type(layer).forward not in (_BatchNorm.forward, BatchNorm.forward):
                self.hook_base_forward(layer)
        self.attributes = AttributeSnapshot(model)

    def hook_base_forward(self, layer: nn.Module) -> None:
        """Observe what a subclass passes to `super().forward`, such as a transposed input.

        That method has no hook, but it begins with a call that checks its input.
        """
        name = "check_input" if isinstance(layer, BatchNorm) else "_check_input_dim"
        check_input = getattr(layer, name)

        def observe_and_check(x: Tensor, *args: Any) -> None:
            if not torch.compiler.is_compiling():
                self.delegating_layers.add(layer)
                self.observe(layer, x)
            check_input(x, *args)

        vars(layer)[name], self.needs_warm_up = observe_and_check, True

    def enter_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and layer not in self.delegating_layers:
            self.observe(layer, [*args, *kwargs.values()][0])

    def observe(self, layer: nn.Module, x: Tensor) -> None:
        if self.hook:
            self.results.append((layer, self.hook(layer, x)))
            self.active_layer = layer

    def exit_layer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.active_layer = None

    def run(
        self,
        batch: Any,
        hook: InputHook[Any] | None = None,
        read_output: Callable[[Any], Any] = list_tensors,
    ) -> Any:
        """Call the model, and return `read_output(output)` from before its attributes are restored.

        `results` then lists (layer, `hook(layer, x)`) for each call of a layer.
        """
        self.warm_up(batch)
        had_compiler = is_compiler_imported()
        self.hook, self.results, self.active_layer = hook, [], None
        try:
            with self.enter_call():
                result = read_output(self.call_forward(batch))
        except Exception:
            if had_compiler == is_compiler_imported():
                raise
        if had_compiler != is_compiler_imported():
            # This call imported the compiler, as torch.cond does, and so ran compiled code.
            return self.run(batch, hook, read_output)
        return result

    def warm_up(self, batch: Any) -> None:
        """Find the delegating layers, before a hook can mistake their argument for their input."""
        if self.needs_warm_up:
            self.needs_warm_up = False
            with suppress(Exception):  # a later call raises it again
                self.try_two_rows(self.run, batch)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Switch a model in training mode to eval mode, through its own `train` method."""
        training_attributes = self.attributes
        self.root.eval()
        self.attributes = AttributeSnapshot(self.root)
        try:
            yield
        finally:
            self.root.train()
            self.attributes = training_attributes
            self.attributes.restore()

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        """Run compiled code eagerly in the block, and restore the model's attributes after it."""
        try:
            with eager_mode.activate():
                yield
        finally:
            self.attributes.restore()

    def call_forward(self, batch: Any) -> Any:
        """Pass a copy of `batch`, since a model may overwrite its input."""
        return self.forward(self.model, copy_batch(batch, self.device))

    def try_two_rows[Result](self, function: Callable[[Any], Result], batch: Any) -> Result:
        """Call `function` on two rows of `batch`, or on all of it if the model refuses those."""
        # A second input may hold row indices, and on a GPU an index out of range is fatal.
        has_one_input = self.forward is call_with_batch and not isinstance(batch, Mapping)
        if has_one_input or self.device.type == "cpu":
            with suppress(Exception):
                return function(map_tensors(lambda x: x[:2].clone() if x.dim() else x, batch))
        return function(batch)


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


class EagerMode:
    """Runs compiled code eagerly. Otherwise it would skip our hooks, or recompile for them.

    torch's setting applies to all threads, so the last thread to leave is the one to restore it.
    """

    def __init__(self) -> None:
        self.lock, self.user_count, self.stance = threading.Lock(), 0, ExitStack()

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self.lock:
            self.user_count += 1
            if is_compiler_imported():  # set_stance would import it, which takes seconds
                self.stance.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        finally:
            with self.lock:
                self.user_count -= 1
                if self.user_count == 0:
                    self.stance.close()


eager_mode = EagerMode()
