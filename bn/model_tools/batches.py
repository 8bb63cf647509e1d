"""Read batches in the forms that users have them, and refuse those that are ambiguous."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from bn.common.tensors import count_bytes, list_tensors, map_leaves, map_tensors

type Batches = Iterable[Any]
type Forward = Callable[[Any, Any], Any]  # (model, batch) -> the model's output

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
MAX_REORDERED_BATCHES = 100_000  # iterating a longer sampler would take seconds
GOLDEN_RATIO = 0.618034


def read_batches(batches: Batches, max_batches: int) -> Iterator[Any]:
    """Return up to `max_batches` non-empty batches, from all over the data if it has a length."""
    if max_batches < 1:
        raise ValueError(f"max_batches must be 1 or more, got {max_batches}.")
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        raise TypeError("batches is a Dataset, which holds examples. Wrap it in a DataLoader.")
    if is_single_batch(batches):
        batches = [batches]
    elif isinstance(batches, list | tuple):
        batches = [batches[index] for index in spread_indices(len(batches))]
    else:
        if isinstance(batches, DataLoader) and type(batches).__iter__ is DataLoader.__iter__:
            batches = reorder_loader(batches, max_batches)
        batches = map(copy_batch, batches)  # an iterator may refill one tensor
    non_empty = (batch for batch in batches if count_bytes(batch) or not list_tensors(batch))
    return islice(non_empty, max_batches)


def copy_batch(batch: Any, device: torch.device | None = None) -> Any:
    """Copy the tensors and arrays. Other objects, such as a graph, get a shallow copy."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True)
        with suppress(TypeError):  # such as an open file
            return copy.copy(leaf)
        return leaf

    return map_leaves(copy_leaf, batch)


def spread_indices(length: int) -> list[int]:
    """Order `range(length)` so that every prefix covers it evenly: the first, the last, ...

    The last batch comes early because it may be short.
    """
    return sorted(range(length), key=lambda i: 0 if i == length - 1 else i * GOLDEN_RATIO % 1)


def reorder_loader(loader: DataLoader[Any], max_batches: int) -> DataLoader[Any]:
    """Return a copy of `loader` that follows `spread_indices` and has its own generator."""
    generator, batch_sampler = torch.Generator().manual_seed(0), loader.batch_sampler
    if isinstance(batch_sampler, BatchSampler):
        batch_sampler = copy.copy(batch_sampler)
        batch_sampler.sampler = replace_generator(batch_sampler.sampler, generator)
    try:
        length = len(batch_sampler)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        length = 0
    if batch_sampler is not None and 0 < length <= MAX_REORDERED_BATCHES:
        selected = dict.fromkeys(spread_indices(length)[:max_batches])
        for position, indices in enumerate(islice(batch_sampler, length)):
            if position in selected:
                selected[position] = copy.copy(indices)  # a sampler may refill one list
        batch_sampler = [indices for indices in selected.values() if indices is not None]
    # A shallow copy keeps every other setting. DataLoader forbids assigning these attributes.
    loader = copy.copy(loader)
    vars(loader).update(batch_sampler=batch_sampler, generator=generator, persistent_workers=False)
    vars(loader)["sampler"] = replace_generator(loader.sampler, generator)
    return loader


def replace_generator(sampler: Any, generator: torch.Generator) -> Any:
    """Return a copy of one of torch's random samplers that draws from `generator`."""
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        sampler = copy.copy(sampler)
        sampler.generator = generator
    return sampler


def is_single_batch(batches: Batches) -> bool:
    """Whether `batches` is one batch, such as (x, y), and not a sequence of batches."""
    if not isinstance(batches, list | tuple) or not all(map(torch.is_tensor, batches)):
        return isinstance(batches, Tensor | Mapping)
    if len({(tensor.dim(), tensor.dtype) for tensor in batches}) > 1:
        return True
    if len(batches) == 2 and len(batches[0]) == len(batches[1]) > 0 and not are_adjacent(*batches):
        raise ValueError(
            f"Tensors of shapes {tuple(batches[0].shape)} and {tuple(batches[1].shape)} may be one "
            "(x, y) pair or two batches. Pass [(x, y)] for a pair, or iter([x1, x2]) for two "
            "batches."
        )
    return False


def are_adjacent(first: Tensor, second: Tensor) -> bool:
    """Whether `second` starts where `first` ends in one storage, as the results of `split` do."""
    end = first.data_ptr() + len(first) * first.stride(0) * first.itemsize
    return first.untyped_storage() is second.untyped_storage() and second.data_ptr() == end


def concatenate_batches(batches: list[Any]) -> Any:
    """Concatenate the batches' tensors along axis 0. All other values are the first batch's.

    Raises ValueError or RuntimeError if the batches do not have matching tensors.
    """
    columns = iter(list(zip(*map(list_tensors, batches), strict=True)))

    def concatenate_column(first: Tensor) -> Tensor:
        column = next(columns)
        return torch.cat(column) if first.dim() and len(column) > 1 else first

    return map_tensors(concatenate_column, batches[0])


def count_rows(batch: Any) -> int:
    """Return the length of the batch's first tensor that has an axis, or 1 if there is none."""
    return next((len(tensor) for tensor in list_tensors(batch) if tensor.dim()), 1)


def get_forward_signature(model: nn.Module) -> inspect.Signature:
    """For a wrapper that passes on `*args`, such as AveragedModel, use the wrapped model's."""
    signature, children = inspect.signature(model.forward), list(model.children())
    first = next(iter(signature.parameters.values()), None)
    if first and first.kind is first.VAR_POSITIONAL and len(children) == 1:
        return get_forward_signature(children[0])
    return signature


def call_with_batch(model: nn.Module, batch: Any) -> Any:
    """Call `model` on a tensor, on the x of an (x, y) pair, or on a dict of its arguments."""
    signature = get_forward_signature(model)
    parameters = list(signature.parameters.values())
    # The second element of a pair might be meant for a second parameter such as mask=None.
    is_ambiguous = any(p.default is None and p.name not in LABEL_KEYS for p in parameters[1:2])
    args, kwargs = None, {}
    match batch:
        case (Tensor() as x) | [Tensor() as x] | [Tensor() as x, None]:
            args = [x]
        case [Tensor() as x, _] if not is_ambiguous:
            args = [x]
        case Mapping() if batch.keys() <= signature.parameters.keys():
            args, kwargs = [], {**batch}
    if args is not None and can_bind(signature, args, kwargs):
        return model(*args, **kwargs)
    keys = f" with keys {list(batch)}" if isinstance(batch, Mapping) else ""
    raise TypeError(
        f"Cannot tell how to pass this {type(batch).__name__}{keys} to a model that takes "
        f"{list(signature.parameters)}. Pass forward=, as in "
        "forward=lambda model, batch: model(batch[0], batch[1])."
    )


def can_bind(signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]) -> bool:
    with suppress(TypeError):
        signature.bind(*args, **kwargs)
        return True
    return False
