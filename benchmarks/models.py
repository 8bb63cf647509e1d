"""The model tools at ResNet size, relative to plain forward passes over the same batches."""

import copy
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import bn
from benchmarks.timing import measure_median_times, print_header, print_row
from bn.course import fashion_mnist, launch

MODEL_NAMES = ("resnet18", "resnet50", "mobilenet_v2")
BATCH_SHAPE = (8, 3, 112, 112)
MAX_BYTES = 256 * 2**20
PROCESS_STATUS = Path("/proc/self/status")  # Linux only


@torch.no_grad()
def run_forward(model: nn.Module, batches: list[Tensor]) -> None:
    for x in batches:
        model(x)


def load_images(count: int, size: int) -> Tensor:
    return F.interpolate(fashion_mnist().train.x[:count], size, mode="bilinear").repeat(1, 3, 1, 1)


def benchmark_concatenated(
    models: dict[str, nn.Module], image_count: int, size: int, batch_size: int
) -> None:
    columns = ["Model", "update_bn", "recalibrate", "with forward=", "diagnose"]
    title = f"Time in forward passes: {image_count} images of {size} px, batches of {batch_size}"
    print_header(title, columns)
    batches = list(load_images(image_count, size).split(batch_size))
    for name, model in models.items():
        baseline, *durations = measure_median_times(
            partial(run_forward, model, batches),
            partial(update_bn, batches, copy.deepcopy(model)),
            partial(bn.recalibrate, model, batches),
            partial(bn.recalibrate, model, batches, forward=nn.Module.__call__),
            partial(bn.diagnose, model, batches),
        )
        print_row(name, *(duration / baseline for duration in durations))


def recalibrate_copy(model: nn.Module, batches: list[Tensor]) -> None:
    """Every call starts from the same statistics, since nearer ones may need fewer passes."""
    bn.recalibrate(copy.deepcopy(model), batches, max_batches=len(batches))


def benchmark_several_sizes() -> None:
    import timm  # only this table needs pretrained weights

    columns = ["Model", "Images", "recalibrate"]
    print_header("Time in forward passes: 48 to 60 px, batches of 16, pretrained", columns)
    for name, image_count in ("resnet18", 128), ("resnet18", 1280), ("resnet50", 128):
        model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
        parts = enumerate(load_images(image_count, 64).split(16))
        batches = [F.interpolate(x, 48 + 4 * (index % 4), mode="bilinear") for index, x in parts]
        baseline, duration = measure_median_times(
            partial(run_forward, model, batches),
            partial(recalibrate_copy, model, batches),
            rounds=3,
        )
        print_row(name, image_count, duration / baseline)


def freeze_and_unfreeze(model: nn.Module) -> None:
    bn.unfreeze(bn.freeze(model))


def benchmark_folding(models: dict[str, nn.Module]) -> None:
    columns = ["Model", "freeze and unfreeze", "fold", "1 image", "8 images", "8, channels_last"]
    print_header(f"Forward passes over {BATCH_SHAPE}; then inference, original / folded", columns)
    x = torch.randn(BATCH_SHAPE)
    for name, model in models.items():
        baseline, *durations = measure_median_times(
            partial(run_forward, model, [x]),
            partial(freeze_and_unfreeze, model),
            partial(bn.fold, model, x[:1]),
            rounds=1,
        )
        ratios, folded = [duration / baseline for duration in durations], bn.fold(model, x)
        for batch in x[:1], x, x.contiguous(memory_format=torch.channels_last):
            original_time, folded_time = measure_median_times(
                partial(run_forward, model, [batch]), partial(run_forward, folded, [batch])
            )
            ratios.append(original_time / folded_time)
        print_row(name, *ratios)


def read_memory_bytes(field: str) -> int:
    """Read this process's memory. `getrusage` would report its parent's peak."""
    return 1024 * int(PROCESS_STATUS.read_text().partition(f"{field}:")[2].split()[0])


def measure_extra_memory(tool: Callable[..., object], max_batches: int | None) -> float:
    """Return the peak memory that `tool` adds on ResNet-18, as a multiple of MAX_BYTES."""
    model = torchvision.models.resnet18().eval()
    run_forward(model, [torch.randn(BATCH_SHAPE)])
    batches = ((torch.randn(BATCH_SHAPE), torch.randint(10, BATCH_SHAPE[:1])) for _ in range(30))
    before = read_memory_bytes("VmRSS")
    with warnings.catch_warnings(action="ignore"):  # that not all the batches fit
        tool(model, batches, max_bytes=MAX_BYTES, max_batches=max_batches)
    return (read_memory_bytes("VmHWM") - before) / MAX_BYTES


def benchmark_memory() -> None:
    print_header(f"Peak extra memory / max_bytes of {MAX_BYTES >> 20} MiB", ["Call", "Ratio"])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for tool, max_batches in (bn.recalibrate, None), (bn.recalibrate, 30), (bn.diagnose, 30):
            ratio = executor.submit(measure_extra_memory, tool, max_batches).result()
            print_row(f"{tool.__name__}, {max_batches=}", ratio)


def measure_sync_overhead(name: str, shape: tuple[int, ...]) -> float:
    """Run in two processes: a training step's time with our SyncBatchNorm over torch's BN."""
    import statistics
    import time

    import torchvision

    norms, x = [bn.SyncBatchNorm, nn.BatchNorm2d], torch.randn(shape)
    models = [torchvision.models.get_model(name, norm_layer=norm) for norm in norms]
    ratios = []
    for _ in range(7):
        durations = []
        for model in models:
            dist.barrier()
            start = time.perf_counter()
            model(x).sum().backward()
            durations.append(time.perf_counter() - start)
        ratios.append(durations[0] / durations[1])
    return statistics.median(ratios)


def main() -> None:
    models = {name: torchvision.models.get_model(name).eval() for name in MODEL_NAMES}
    benchmark_concatenated(models, image_count=256, size=64, batch_size=32)
    benchmark_concatenated(models, image_count=32, size=224, batch_size=8)
    benchmark_several_sizes()
    benchmark_folding(models)
    if PROCESS_STATUS.exists():
        benchmark_memory()
    print_header("A training step in two processes", ["Model", "bn.SyncBatchNorm / local torch BN"])
    for name in "resnet18", "resnet50":
        print_row(name, max(launch(measure_sync_overhead, name, BATCH_SHAPE)))
