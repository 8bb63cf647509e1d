import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bn.model_tools.measurement import compute_moments
from bn.model_tools.solver import TOLERANCES

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], dim=1)[:, : x.shape[1]],
}


@given(
    st.integers(1, 40),
    st.sampled_from([1, 5, 32, 99]),
    st.sampled_from([0, 1e4]),
    st.sampled_from([0, 30, 1e5]),
    st.sampled_from(list(LAYOUTS)),
)
def test_float32_moments_are_accurate_with_an_outlier_first(
    row_count, length, mean, outlier, layout
):
    x = torch.randn(row_count, 2, length, generator=torch.Generator().manual_seed(0)) * 0.1 + mean
    x = LAYOUTS[layout](x)
    x[0] += outlier
    var, mean = torch.var_mean(x.double(), (0, 2), correction=0)
    assert_close(compute_moments(x).var, var, rtol=1e-5, atol=0)
    assert ((compute_moments(x).mean - mean).abs() <= 1e-6 * var.sqrt()).all()


@given(
    st.sampled_from([31, 32, 100, 127, 128, 131, 4096]),
    st.sampled_from([1, 4, 49]),
    st.sampled_from([0, 5, 9.8, 15, 30, 1e4]),
    st.sampled_from(list(LAYOUTS)),
)
def test_uniform_background_is_measured_within_tolerance(row_count, length, mean_over_std, layout):
    """Repeated values all round in one direction, which is the worst case for a sequential sum."""
    torch.manual_seed(0)
    x = torch.zeros(row_count, 64, length)
    x[-1] = row_count**0.5
    x = (x + mean_over_std) * (1 + torch.rand(64, 1))
    var, mean = torch.var_mean(x.double(), (0, 2), correction=0)
    moments = compute_moments(LAYOUTS[layout](x))
    errors = (moments.mean - mean).abs() + (moments.var.sqrt() - var.sqrt()).abs()
    assert moments.n == row_count * length
    assert (errors <= TOLERANCES[torch.float32] / 5 * var.sqrt()).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [0.0, 0.1, 1234.567])
def test_constant_channel_has_no_variance(layout, value):
    x = torch.randn(128, 3, 9)
    x[:, 1] = value
    moments = compute_moments(LAYOUTS[layout](x))
    assert (moments.mean[1], moments.var[1]) == (x[0, 1, 0], 0)
