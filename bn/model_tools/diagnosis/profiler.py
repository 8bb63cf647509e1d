"""Run the model on each batch in both modes, and record what its BatchNorm layers receive."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bn.model_tools.batches import Forward, count_rows
from bn.model_tools.diagnosis import probes
from bn.model_tools.diagnosis.records import LayerRecord, ModelRecord, count_values
from bn.model_tools.freezing import is_frozen
from bn.model_tools.hooks import HookedModel, InputHook
from bn.model_tools.introspection import (
    describe_missing_layers,
    find_batch_norms,
    find_eval_children,
    find_library_frozen_layers,
    has_invalid_statistics,
    has_training_leaf,
    stack_statistics,
)
from bn.model_tools.measurement import add_moments, compute_moments, is_measurable
from bn.model_tools.memory import BatchStore
from bn.model_tools.model_state import sandbox_model


def profile_model(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, store: BatchStore
) -> ModelRecord:
    """Measure `model`, and add to `store` batches that it can run in eval mode."""
    profiler = LayerProfiler(model)
    eval_dropout_callers: tuple[str, ...] = ()
    graph_buffer_owners = probes.find_graph_buffers(model)
    with sandbox_model(model), torch.no_grad():
        model.train()
        for layer in profiler.records:
            profiler.update(layer, can_train=layer.training)
            layer.track_running_stats = False  # so that training mode leaves the statistics alone
        hooked = HookedModel(model, profiler.records, forward)
        for batch in batches:
            if profiler.profile_batch(hooked, batch) and store.total_bytes <= store.budget:
                store.append(batch)
        if store:
            profiler.remeasure_non_random_batches(hooked, store)
            biased_layers, eval_dropout_callers = probes.inspect_call(hooked, store.first)
            for layer, record in profiler.records.items():
                is_shared = record.is_comparable and len(record.eval_inputs) > 1
                is_recurrent = is_shared and probes.is_recurrent(hooked, store.first, layer)
                profiler.update(layer, follows_bias=layer in biased_layers)
                profiler.update(layer, is_recurrent=is_recurrent)
    if store:
        with profiler.record_training_error():
            updated_layers, owners = probes.run_training_step(model, store.first, forward)
            graph_buffer_owners += owners
            for layer in updated_layers:
                profiler.update(layer, updates_in_backward=True)

    invalid_buffers = {name: t for name, t in model.named_buffers() if is_invalid_buffer(name, t)}
    parameters = dict(model.named_parameters())
    return ModelRecord(
        layers=profiler.list_records(),
        missing_layers_message=describe_missing_layers(model, find_library_frozen_layers(model)),
        is_training=model.training,
        is_learning=has_training_leaf(model) or any(p.requires_grad for p in parameters.values()),
        is_random=profiler.is_random,
        row_counts=tuple(profiler.row_counts),
        invalid_buffer_owners=probes.get_owners(invalid_buffers),
        has_float16_overflow=all(
            t.dtype == torch.float16 and not t.isnan().any() for t in invalid_buffers.values()
        ),
        non_finite_parameter_owners=probes.get_owners(
            name for name, value in parameters.items() if not value.isfinite().all()
        ),
        graph_buffer_owners=graph_buffer_owners,
        eval_dropout_callers=eval_dropout_callers,
        training_error=profiler.training_error,
    )


def is_invalid_buffer(name: str, buffer: Tensor) -> bool:
    """Every module's buffers count, for hand-written layers. In other buffers inf may be a mask."""
    if buffer.layout != torch.strided:
        return False
    return bool(
        buffer.isnan().any()
        or ("running" in name and buffer.isinf().any())
        or (name.endswith("running_var") and buffer.min() < 0)
    )


def read_settings(layer: Any, name: str, is_eval_child: bool) -> LayerRecord:
    has_statistics = layer.running_mean is not None and layer.running_var is not None
    return LayerRecord(
        name=name,
        channel_count=layer.num_features,
        eps=layer.eps,
        momentum=layer.momentum,
        stored=stack_statistics(layer).detach().cpu().double() if has_statistics else None,
        has_invalid_statistics=has_statistics and has_invalid_statistics(layer),
        is_tracking=layer.track_running_stats,
        was_built_tracking=layer.num_batches_tracked is not None,
        is_training=layer.training,
        is_eval_child=is_eval_child,
        has_fixed_affine=layer.affine and not any(p.requires_grad for p in layer.parameters()),
        has_trained_beta=layer.bias is not None and bool(layer.bias.any()),
    )


class LayerProfiler:
    """Input hooks that replace each layer's record with an updated one."""

    def __init__(self, model: nn.Module) -> None:
        batch_norms, eval_children = find_batch_norms(model), find_eval_children(model)
        self.records: dict[Any, LayerRecord] = {
            layer: read_settings(layer, name, layer in eval_children)
            for name, layer in model.named_modules()
            if layer in batch_norms or is_frozen(layer)
        }
        self.call_order: dict[Any, None] = {}
        self.call_counts = Counter[Any]()  # in the current forward pass
        self.row_counts: list[int] = []
        self.training_error, self.is_random = "", False

    def update(self, layer: Any, **changes: Any) -> None:
        self.records[layer] = replace(self.records[layer], **changes)

    def list_records(self) -> tuple[LayerRecord, ...]:
        return tuple(self.records[layer] for layer in self.call_order | dict.fromkeys(self.records))

    @contextmanager
    def record_training_error(self) -> Iterator[None]:
        """A model that is written for inference alone can still be examined in eval mode."""
        try:
            yield
        except Exception as error:
            self.training_error = self.training_error or f"{type(error).__name__}: {error!s:.100}"

    def profile_batch(self, hooked: HookedModel, batch: Any) -> bool:
        """Return whether the model ran in eval mode."""
        self.row_counts.append(count_rows(batch))
        with self.record_training_error():
            output = self.run(hooked, batch, self.record_training_input)
            if output is not None and len(self.row_counts) == 1:
                self.is_random = probes.is_random(hooked, batch, output)
        with hooked.use_eval_mode():
            return self.run(hooked, batch, self.record_eval_input) is not None

    def run(self, hooked: HookedModel, batch: Any, hook: InputHook[None]) -> list[Tensor] | None:
        """Return the output's tensors, or None if a BatchNorm layer raised an error."""
        self.call_counts.clear()
        try:
            return hooked.run(batch, hook)
        except Exception as error:
            if hooked.active_layer is None or isinstance(error, torch.OutOfMemoryError):
                raise
            record = self.records[hooked.active_layer]
            shape = record.shapes[-1] if record.shapes else ()
            # A wrong channel count and a single value per channel have rules of their own.
            if len(shape) < 2 or (shape[1] == record.channel_count and count_values(shape) > 1):
                failure = f"On an input of shape {shape}, the layer raised: {error}."
                self.update(hooked.active_layer, failure=failure)
            return None

    def record_training_input(self, layer: Any, x: Tensor) -> None:
        record = self.records[layer]
        self.call_order.setdefault(layer)
        self.update(layer, shapes=(*record.shapes, tuple(x.shape)))
        if self.row_counts[-1] == max(self.row_counts):
            counts = (*record.full_batch_value_counts, count_values(tuple(x.shape)))
            self.update(layer, full_batch_value_counts=counts)
        if is_measurable(layer, x):
            moments = compute_moments(x)
            current = torch.stack([moments.mean, moments.var])
            lowest, highest = record.training_range or (current, current)
            self.update(
                layer,
                training_input=add_moments(record.training_input, moments),
                training_range=(lowest.minimum(current), highest.maximum(current)),
            )

    def record_eval_input(self, layer: Any, x: Tensor) -> None:
        self.call_order.setdefault(layer)
        if not is_measurable(layer, x):
            return
        # Where the batch is a fair sample, its own statistics replace the running ones. One layer's
        # error, or many layers' sampling noise, then cannot make later layers look wrong.
        self.record_eval_moments(layer, x, len(x) >= 4 and count_values(tuple(x.shape)) >= 16)
        record, row_count = self.records[layer], self.row_counts[-1]
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        means = compute_moments(x.flatten(2).mean(2) if x.dim() > 2 else x)
        self.update(
            layer,
            example_means=add_moments(record.example_means, means),
            within_batch_sum=record.within_batch_sum + means.var * means.n,
        )
        if len(x) == row_count or len(x) % max(row_count, 1):  # not several frames of each example
            self.update(layer, eval_call_count=record.eval_call_count + 1)
        if x.dim() == 3 and x.shape[1] == x.shape[2] > 1:
            self.update(layer, last_axis_shares=(*record.last_axis_shares, measure_last_axis(x)))
        if x.dim() <= 3 and row_count and len(x) % row_count == 0:
            share = measure_padding(x.movedim(1, -1).reshape(row_count, -1, x.shape[1]))
            self.update(layer, padding_shares=(*record.padding_shares, share))

    def record_eval_moments(self, layer: Any, x: Tensor, is_fair_sample: bool = False) -> None:
        if not is_measurable(layer, x):
            return
        record, index = self.records[layer], self.call_counts[layer]
        self.call_counts[layer] += 1
        layer.training = record.can_train and (is_fair_sample or record.has_unusable_statistics)
        by_call = dict(enumerate(record.eval_inputs))
        by_call[index] = add_moments(by_call.get(index), compute_moments(x))
        self.update(layer, eval_inputs=tuple(by_call.values()))

    def remeasure_non_random_batches(self, hooked: HookedModel, store: BatchStore) -> None:
        """A non-random batch is no fair sample, so measure again with the running statistics."""
        if any(record.has_non_random_batches for record in self.records.values()):
            for layer in self.records:
                self.update(layer, eval_inputs=())
            for batch in store:
                with hooked.use_eval_mode():
                    self.run(hooked, batch, self.record_eval_moments)


def measure_last_axis(x: Tensor) -> float:
    """Return how much more of the variance of (N, C, L) the last axis explains than axis 1 does."""
    along_last, along_channels = (x.mean((0, axis)).var(correction=0) for axis in (1, 2))
    return float((along_last - 4 * along_channels) / x.var(correction=0))


def measure_padding(sequences: Tensor) -> float:
    """Return the share of (N, L, C) positions in a run of one repeated vector at either end."""
    padded_count, length = 0.0, sequences.shape[1]
    for ordered in sequences, sequences.flip(1):
        run_lengths = torch.isclose(ordered, ordered[:, :1], atol=0).all(2).cumprod(1).sum(1)
        padded_count += float(run_lengths[(run_lengths > 1) & (run_lengths < length)].sum())
    return padded_count / (len(sequences) * length)
