"""The tools keep their tensors within `max_bytes`. `make bench` measures the whole process."""

import tempfile
import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bn
from tests.support.oracles import assert_calibrated

MAX_BYTES = 1_000_000


class FeatureCollector(nn.Module):
    """Keeps every layer's functional output until it returns, and records their total size."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(25) for _ in range(12))
        self.sizes = set()

    def forward(self, x):
        features = [x]
        for norm in self.norms:
            features.append(nn.functional.relu(norm(features[-1]) + 1))
        self.sizes.add(sum(feature.nbytes for feature in features))
        return sum(features)


def test_default_reads_the_batches_whose_activations_fit():
    model, batches = FeatureCollector(), torch.randn(200, 2, 25, 5).unbind()
    with pytest.warns(UserWarning, match=r"Only \d+ of the batches"):
        bn.recalibrate(model, batches, max_bytes=MAX_BYTES)
    assert MAX_BYTES / 4 < max(model.sizes) <= MAX_BYTES


def test_max_batches_reads_more_than_fits():
    model, x = FeatureCollector(), torch.randn(30, 4, 25, 20)
    bn.recalibrate(model, x.unbind(), max_bytes=MAX_BYTES, max_batches=30)
    assert max(model.sizes) <= MAX_BYTES
    assert_calibrated(model, lambda: model(x.flatten(0, 1)), rtol=1e-3)


def test_diagnose_recalibrates_within_max_bytes():
    model = FeatureCollector().eval()
    batches = [(x, x.argmax(1)) for x in torch.randn(20, 2, 25, 50)]
    assert bn.diagnose(model, batches, max_bytes=MAX_BYTES).trial.after is not None
    assert max(model.sizes) <= MAX_BYTES


def test_tensors_that_do_not_grow_with_the_batch_are_not_counted(recwarn):
    def forward(model, x):
        return model(x + torch.zeros(100_000, 3)[: len(x)])

    layer, x = nn.BatchNorm1d(3), torch.randn(400, 3)
    bn.recalibrate(layer, x.split(8), forward=forward, max_bytes=100_000)
    assert not recwarn
    assert_close(layer.running_var, x.var(0))


def test_pairwise_matrix_stays_within_max_bytes():
    sizes = set()

    def forward(model, x):
        sizes.add((model(x) @ x.T).nbytes)

    bn.recalibrate(
        nn.BatchNorm1d(1), torch.randn(4000, 1).split(40), forward=forward, max_bytes=10**7
    )
    assert max(sizes) <= 10**7


def test_batches_beyond_max_bytes_wait_in_files_that_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, file_counts, references = torch.randn(40, 100, 3), set(), []

    def forward(model, batch):
        assert type(batch) is UserDict and batch["name"] == "train"
        file_counts.add(len(list(tmp_path.rglob("*.pt"))))
        references.append(weakref.ref(batch["x"]))
        return model(batch["x"])

    batches = (UserDict(x=part, name="train") for part in x)
    layer = nn.BatchNorm1d(3)
    bn.recalibrate(layer, batches, forward=forward, max_batches=40, max_bytes=20_000)
    assert_close(layer.running_var, x.flatten(0, 1).var(0))
    assert max(file_counts) == 36  # four batches of 1,200 bytes fit in a quarter of max_bytes
    assert not list(tmp_path.iterdir()) and not any(reference() for reference in references)


@pytest.mark.parametrize("tool", [bn.recalibrate, bn.diagnose])
def test_negative_max_bytes_is_refused(tool):
    with pytest.raises(ValueError, match="max_bytes must be 0 or more, got -1"):
        tool(nn.BatchNorm1d(3), torch.eye(3), max_bytes=-1)


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_matrices_stay_within_max_bytes(batch_first):
    attention, sizes = nn.MultiheadAttention(4, 4, batch_first=batch_first).eval(), set()

    def forward(model, x):
        y, weights = attention(x, x, x)
        sizes.add(attention.num_heads * weights.nbytes)
        return model(y.mT)

    batches = torch.randn(20, *((2, 48) if batch_first else (12, 8)), 4).unbind()
    bn.recalibrate(nn.BatchNorm1d(4), batches, forward=forward, max_bytes=MAX_BYTES)
    assert max(sizes) <= MAX_BYTES / 2


def test_numpy_batches_count_towards_max_bytes():
    batches = [np.ones((100, 100), "float32")] * 50
    with pytest.warns(UserWarning, match="Only"):
        bn.recalibrate(
            nn.BatchNorm1d(100),
            batches,
            forward=lambda m, x: m(torch.from_numpy(x)),
            max_bytes=MAX_BYTES,
        )


def test_failed_shortcut_releases_its_activations_before_the_retry():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    activations, live_counts = weakref.WeakValueDictionary(), []

    def forward(model, x):
        live_counts.append(len(activations))
        activations[len(live_counts)] = features = model[0](x)
        return model[1](features) + features  # reads the input that the shortcut overwrites

    bn.recalibrate(model, torch.randn(24, 3, 4, 4).split(8), forward=forward)
    assert set(live_counts) == {0}


def test_diagnose_releases_a_failed_training_step_before_the_retry():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    activations, live_counts, failures = weakref.WeakValueDictionary(), [], []

    def forward(model, x):
        live_counts.append(len(activations))
        output = model(x)
        if output.requires_grad and len(failures) < 2:  # on two rows, and then on the whole batch
            failures.append(len(x))
            activations[len(x)] = output
            raise RuntimeError("no gradient in eager mode")
        return output

    bn.diagnose(model, torch.randn(24, 3).split(8), forward=forward)
    assert failures == [2, 8]
    assert set(live_counts) == {0}
