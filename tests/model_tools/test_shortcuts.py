import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from bn.model_tools.shortcuts import ConvolutionShortcuts, OverwrittenInputError


@pytest.fixture
def layers():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(3).eval()
    norm.running_mean.normal_()
    with torch.no_grad():
        yield nn.Conv2d(3, 3, 3), norm


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_is_unchanged_and_reuses_the_convolution_output(layers, memory_format):
    conv, norm = layers
    x = torch.randn(4, 3, 6, 6).contiguous(memory_format=memory_format)
    expected = norm(conv(x)).relu()
    with ConvolutionShortcuts().activate():
        features = conv(x)
        actual = norm(features).relu_()
    assert_close(actual, expected)
    assert actual.data_ptr() == features.data_ptr()


def test_reading_an_overwritten_input_raises(layers):
    conv, norm = layers
    with ConvolutionShortcuts().activate(), pytest.raises(OverwrittenInputError):
        features = conv(torch.randn(4, 3, 6, 6))
        torch.cat([norm(features), features])


def test_tensor_from_outside_the_block_is_not_overwritten(layers):
    conv, norm = layers
    features = conv(torch.randn(4, 3, 6, 6))
    expected = features.clone()
    with ConvolutionShortcuts().activate():
        norm(features)
    assert_close(features, expected)


@given(st.integers(1, 3), st.integers(1, 9), st.sampled_from([1, 2]), st.booleans())
@torch.no_grad()
def test_views_of_a_residual_block_are_unchanged(channel_count, size, stride, is_channels_last):
    torch.manual_seed(0)
    first = nn.Conv2d(channel_count, 4, 3, stride, padding=1)
    branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)).eval()
    branch[1].running_mean.normal_()
    x = torch.randn(5, channel_count, size, size)

    def run_block():
        if is_channels_last:
            features = first(x.to(memory_format=torch.channels_last))
            return (features + branch(features)).permute(0, 2, 3, 1).view(5, -1)
        features = first(x)
        return (features + branch(features)).view(5, -1)

    expected = run_block()
    with ConvolutionShortcuts().activate():
        assert_close(run_block(), expected)


def test_view_of_the_wrong_size_still_raises():
    with ConvolutionShortcuts().activate(), pytest.raises(RuntimeError, match="invalid for input"):
        torch.ones(6).view(4)
