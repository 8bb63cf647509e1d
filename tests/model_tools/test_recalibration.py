import itertools
import threading
import weakref
from functools import partial

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bn
from bn.model_tools import recalibration
from tests.support.oracles import assert_calibrated
from tests.support.snapshots import assert_model_unchanged

VALID_BATCH = torch.arange(12.0, dtype=torch.float64).view(4, 3)


def build_mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 4)]
    return nn.Sequential(*layers, bn.BatchNorm1d(4, momentum=None)).double()


def assert_exact(model, x):
    assert_calibrated(model, lambda: model(x), rtol=1e-4)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Siamese(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + super().forward(2 * x + 1)


class PreActivation(nn.Sequential):
    """Reads the convolution's output again, after the BatchNorm."""

    def forward(self, x):
        conv, norm, activation = self
        x = conv(x)
        return activation(norm(x)) + x


@st.composite
def draw_sequence_model(draw):
    """A model for (N, 3, L) inputs, with skip connections and layers that are called twice."""
    torch.manual_seed(draw(st.integers(0, 99)))
    block = st.tuples(
        st.sampled_from([nn.Sequential, Residual, Siamese, PreActivation]),
        st.sampled_from([nn.BatchNorm1d, bn.BatchNorm1d]),
        st.sampled_from([nn.ReLU, nn.Tanh, nn.Dropout]),
    )
    blocks = [
        container(nn.Conv1d(3, 3, 3, padding=1), norm(3), activation())
        for container, norm, activation in draw(st.lists(block, min_size=1, max_size=5))
    ]
    return nn.Sequential(*blocks).double()


@settings(max_examples=30)
@given(
    draw_sequence_model(),
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([3, 3, 5])), min_size=1, max_size=6),
    st.sampled_from([0, 20_000, 2**30]),
)
def test_generated_models_and_batchings_match_the_oracle(model, shapes, max_bytes):
    batches = [
        torch.randn(row_count, 3, length, dtype=torch.float64) + index
        for index, (row_count, length) in enumerate(shapes)
    ]
    bn.recalibrate(model, iter(batches), max_batches=len(batches), max_bytes=max_bytes)
    assert_calibrated(model, lambda: [model(x) for x in batches], rtol=1e-6)


@settings(max_examples=25)
@given(st.sets(st.integers(0, 30)), st.sampled_from([list, iter]), st.booleans())
def test_result_is_independent_of_the_batching(boundaries, container, has_labels):
    model = build_mlp()
    x = (torch.randn(30, 3, dtype=torch.float64) * 3 + 5).sort(0).values
    batches = [(part, None) if has_labels else part for part in x.tensor_split(sorted(boundaries))]
    bn.recalibrate(model, container(batches) if len(batches) != 2 else iter(batches))
    assert_close(model.state_dict(), bn.recalibrate(build_mlp(), x).state_dict())
    assert_exact(model, x)


@pytest.mark.parametrize("max_bytes", [0, 2**30])
def test_more_batches_than_an_update_pass_reads(max_bytes):
    x = torch.randn(200, 3, dtype=torch.float64).sort(0).values
    assert_exact(bn.recalibrate(build_mlp(), x.split(2), max_batches=100, max_bytes=max_bytes), x)


def test_resnet_matches_the_oracle():
    model, x = torchvision.models.resnet18().double(), torch.randn(12, 3, 32, 32).double()
    assert_exact(bn.recalibrate(model, x.split(2)), x)


def test_model_that_needs_a_contiguous_layout():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.BatchNorm1d(32))
    x = torch.randn(24, 3, 4, 4)

    def forward(model, x):
        return model[2](model[:2](x).view(len(x), -1))

    bn.recalibrate(model, x.split(8), forward=forward)
    assert_calibrated(model, lambda: forward(model, x), rtol=1e-4)


def test_nan_statistics_are_replaced():
    model, x = build_mlp(), torch.randn(33, 3, dtype=torch.float64)
    model[1].running_var.fill_(torch.nan)
    assert_exact(bn.recalibrate(model, DataLoader(TensorDataset(x, x), 8, shuffle=True)), x)


def test_large_mean_in_float32():
    x = torch.randn(4000, 2) * 0.1 + 1e4
    layer = bn.recalibrate(nn.BatchNorm1d(2), x.split(7))
    assert_close(layer.running_var.double(), x.double().var(0), rtol=1e-5, atol=0)


class Recurrent(nn.Module):
    """Declared out of order, with one layer that feeds itself and one that never runs."""

    def __init__(self):
        super().__init__()
        self.last, self.shared, self.unused = (nn.BatchNorm1d(3) for _ in range(3))

    def forward(self, x):
        x.mul_(2)
        return self.last(self.shared(x + self.shared(x).tanh()))


def test_layer_that_feeds_itself_converges():
    x = torch.randn(64, 3) + 2
    with pytest.warns(UserWarning, match=r"\['unused'\] were not recalibrated"):
        model = bn.recalibrate(Recurrent(), x.split(10))
    assert not model.unused.running_mean.any()
    assert_exact(model, x)


def test_statistics_without_a_fixed_point_are_refused():
    layer = nn.BatchNorm1d(3).double()
    with assert_model_unchanged(layer), pytest.raises(RuntimeError, match="did not converge"):
        bn.recalibrate(layer, VALID_BATCH, forward=lambda m, x: m(x + m.running_mean))


class Routed(nn.Module):
    """The expert is declared last, and gets rows only once `first` has centered them."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.expert = (nn.BatchNorm1d(3) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        if (is_routed := x[:, 0] < 0).any():
            x[is_routed] = self.expert(x[is_routed])
        return self.last(x)


@pytest.mark.parametrize("max_bytes", [0, 2**30])
@pytest.mark.parametrize("batch_size", [1, 3, 40])
def test_branch_that_depends_on_earlier_statistics_is_measured(batch_size, max_bytes):
    x = torch.randn(40, 3, dtype=torch.float64) + 20
    model = Routed().double()
    bn.recalibrate(model, x.split(batch_size), max_batches=40, max_bytes=max_bytes)
    assert model.expert.running_mean[0] < -0.5
    assert_exact(model, x)


def test_frozen_layers_and_modes_are_unchanged():
    model, x = build_mlp(), torch.randn(20, 3, dtype=torch.float64)
    with assert_model_unchanged(bn.freeze(model[1])):
        bn.recalibrate(model, x)
    assert [module.training for module in model] == [True, False, True, True, True, True]
    assert model[5].running_mean.any() and model[5].momentum is None


def test_new_wrapper_around_an_eval_model_is_not_a_freeze():
    x = torch.randn(20, 3, dtype=torch.float64)
    assert_exact(bn.recalibrate(nn.Sequential(build_mlp().eval()), x), x)


def test_fully_frozen_model_gives_a_warning():
    model = bn.freeze(build_mlp())
    with assert_model_unchanged(model), pytest.warns(UserWarning, match="No layer was recal"):
        bn.recalibrate(model, VALID_BATCH)


def test_frozen_batch_norm_2d_is_reported_as_already_frozen():
    model, x = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3)), torch.randn(4, 3, 2, 2)
    with pytest.raises(ValueError, match="already frozen"):
        bn.recalibrate(model, x)
    assert "already frozen" in bn.diagnose(model, x)[0].message


@pytest.mark.parametrize("head", [nn.BatchNorm1d, partial(nn.Linear, 4)])
def test_mixed_modes_are_refused_and_both_remedies_work(head):
    model = nn.Sequential(build_mlp().eval(), nn.BatchNorm1d(4), head(4)).double()
    x = torch.randn(20, 3, dtype=torch.float64)
    message = r"'0.1'.*model.eval\(\).*bn.freeze"
    with assert_model_unchanged(model), pytest.raises(ValueError, match=message):
        bn.recalibrate(model, x)
    with assert_model_unchanged(bn.freeze(model[0])):
        assert bn.recalibrate(model, x)[1].running_mean.any()
    assert_exact(bn.recalibrate(bn.unfreeze(model).eval(), x), x)


def test_skipped_layers_are_named():
    untracked = nn.BatchNorm2d(3, track_running_stats=False)
    model = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3), untracked, nn.BatchNorm2d(3))
    with pytest.warns(UserWarning, match=r"\['0', '1'\] were not"):
        bn.recalibrate(model, torch.randn(4, 3, 2, 2))


def yield_then_raise():
    yield VALID_BATCH
    raise OSError("disk failure")


@pytest.mark.parametrize(
    ("make_batches", "error", "message"),
    [
        (list, ValueError, "no batches"),
        (lambda: [VALID_BATCH, VALID_BATCH, VALID_BATCH / 0], ValueError, "'1' receives inf"),
        (lambda: [VALID_BATCH * 1e200], ValueError, "receives inf"),
        (lambda: [VALID_BATCH[:1]], ValueError, "2 or more values"),
        (lambda: [VALID_BATCH, VALID_BATCH.T], RuntimeError, "shapes"),
        (lambda: [{"image": VALID_BATCH}], TypeError, "forward="),
        (yield_then_raise, OSError, "disk"),
    ],
)
def test_error_leaves_the_model_unchanged(make_batches, error, message):
    model, thread_count = build_mlp(), threading.active_count()
    with assert_model_unchanged(model), pytest.raises(error, match=message):
        bn.recalibrate(model, make_batches())
    assert threading.active_count() == thread_count


def test_error_at_the_last_layer_rolls_back_the_first():
    model = build_mlp()
    model[4].weight.data[0] = torch.inf
    with assert_model_unchanged(model), pytest.raises(ValueError, match="'5'"):
        bn.recalibrate(model, [VALID_BATCH])


def test_iterators_batches_are_not_retained():
    references = []

    def generate_batches():
        for _ in range(20):
            assert sum(reference() is not None for reference in references) <= 1
            references.append(weakref.ref(x := torch.randn(4, 3, dtype=torch.float64)))
            yield x

    assert bn.recalibrate(build_mlp(), generate_batches())[1].running_mean.any()


def test_infinite_iterator_is_truncated_at_the_documented_limit():
    batches = (torch.full((1, 1), float(index)) for index in itertools.count())
    with pytest.warns(UserWarning, match="Only 1000 of the batches"):
        layer = bn.recalibrate(nn.BatchNorm1d(1), batches)
    assert layer.running_mean == 499.5


def test_sample_of_a_sorted_loader_covers_all_of_it():
    x = torch.linspace(0, 1, 20_000).view(-1, 1)
    layer = bn.recalibrate(nn.BatchNorm1d(1), DataLoader(x, 10), max_batches=40)
    assert_close((layer.running_mean, layer.running_var), (x.mean(0), x.var(0)), rtol=0.1, atol=0)


def test_progress_bar_appears_only_after_the_delay(capsys, monkeypatch):
    bn.recalibrate(build_mlp(), VALID_BATCH)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(recalibration, "PROGRESS_DELAY_SECONDS", 0)
    bn.recalibrate(build_mlp(), VALID_BATCH)
    assert "recalibrate" in capsys.readouterr().err


@pytest.mark.parametrize("constant", [0.0, 0.3])
def test_constant_channel_keeps_its_variance(constant):
    layer, x = nn.BatchNorm1d(2), torch.randn(50, 2)
    layer.running_var[1], x[:, 1] = 0.01, constant
    bn.recalibrate(layer, x.split(7)).eval()
    assert_close(layer.running_var, torch.tensor([x[:, 0].var(), 0.01]))
    assert layer(x[:1] + 1)[0, 1].item() == pytest.approx(10, rel=1e-3)  # with a variance of 0, 316


def test_small_variance_around_a_huge_mean_is_not_constant():
    x = torch.randn(50, 1, dtype=torch.float64) * 100 + 2e9
    assert_close(bn.recalibrate(nn.BatchNorm1d(1).double(), x).running_var, x.var(0))


def test_callers_autocast_applies():
    model, x = build_mlp().float().eval(), torch.randn(40, 3)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        bn.recalibrate(model, x.split(8))
        assert_close(model[1].running_var, model[0](x).float().var(0))


def test_float16_overflow_names_the_dtype():
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        bn.recalibrate(nn.BatchNorm1d(1).half(), torch.tensor([[0.0], [999.0]]).half())


@pytest.mark.parametrize("shape", [(7, 3, 300, 300), (300_001, 5), (1, 2, 600, 600)])
def test_input_larger_than_a_chunk_gets_exact_statistics(shape):
    x = 3 * torch.randn(shape, dtype=torch.float64) + 100
    layer = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(shape[1]).double().eval()
    bn.recalibrate(layer, x)
    expected = torch.var_mean(x, [0, *range(2, x.dim())])
    assert_close((layer.running_var, layer.running_mean), expected)
