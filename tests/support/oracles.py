"""The results that the model tools must give, computed with plain hooks and without `bn`."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.testing import assert_close

from bn.moments import Moments


def make_rgb_images(x, size):
    return F.interpolate(x, size, mode="bilinear").repeat(1, 3, 1, 1)


def compute_moments(x):
    if len(x) == 0:
        return Moments(x.sum(0), x.sum(0), 0)
    return Moments(x.mean(0), x.var(0, correction=0), len(x))


def find_layers(model):
    """Return the BatchNorm layers by name, frozen ones included."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _NormBase)}


def clone_state(model):
    """Return a copy of every BatchNorm layer's statistics, gamma and beta."""
    return {
        name: [t.clone() for t in (layer.running_mean, layer.running_var, layer.weight, layer.bias)]
        for name, layer in find_layers(model).items()
    }


def collect_inputs(model, run, transform):
    """Return `transform(input)` for each call of each BatchNorm layer during `run()`."""
    inputs = defaultdict(list)

    def record_input(name, _, args):
        inputs[name].append(transform(args[0]))

    with ExitStack() as hooks:
        for name, layer in find_layers(model).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, name)))
        run()
    assert inputs
    return inputs


@torch.no_grad()
def assert_calibrated(model, run, rtol=5e-3):
    """Each layer stores the moments of all that it receives in eval mode during `run()`."""
    inputs = collect_inputs(model.eval(), run, lambda x: x.transpose(0, 1).flatten(1).double())
    for name, parts in inputs.items():
        layer = model.get_submodule(name)
        var, mean = torch.var_mean(torch.cat(parts, 1), 1)
        is_varying = var > 1e-8  # a constant channel keeps its variance
        assert_close(layer.running_var.double()[is_varying], var[is_varying], rtol=rtol, atol=0)
        assert ((layer.running_mean - mean).abs() <= rtol * (var.sqrt() + 0.02)).all(), name


def find_unfoldable_layers(model, x):
    """Return the layers whose input, according to autograd, is no convolution's or Linear's."""
    origins = collect_inputs(model, lambda: model(x), lambda x: type(x.grad_fn).__name__)
    return {name for name, (origin,) in origins.items() if not origin.startswith(("Conv", "Addmm"))}


def list_problems(report):
    """Return the code and layers of each error and warning."""
    return [(finding.code, finding.layers) for finding in report if finding.level != "note"]
