import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bn.model_tools.extrapolation import Extrapolation
from tests.support.oracles import compute_moments

row_counts = st.lists(st.integers(1, 50), min_size=1, max_size=8)


def make_inputs(row_counts):
    """Each call has its own mean, as the batches of a sorted loader do."""
    return [torch.randn(count, 3).double() + 3 * torch.randn(3) for count in row_counts]


def list_predictions(old_inputs, new_inputs):
    extrapolation = Extrapolation(compute_moments(torch.cat(old_inputs)), eps=1e-5)
    pairs = zip(old_inputs, new_inputs, strict=True)
    return [extrapolation.replace_call(*map(compute_moments, pair)) for pair in pairs]


@given(row_counts)
def test_prediction_is_exact_once_every_call_is_replaced(row_counts):
    torch.manual_seed(0)
    old_inputs, new_inputs = make_inputs(row_counts), make_inputs(row_counts)
    expected = compute_moments(torch.cat(new_inputs))
    assert_close(list_predictions(old_inputs, new_inputs)[-1], expected)


@given(row_counts, st.sampled_from([0, 1e6]))
def test_unchanged_calls_leave_the_total_unchanged(row_counts, mean):
    torch.manual_seed(0)
    inputs = [x * torch.tensor([1, 1e-3, 0]) + mean for x in make_inputs(row_counts)]
    expected = compute_moments(torch.cat(inputs))
    for prediction in list_predictions(inputs, inputs):
        assert_close(prediction.mean, expected.mean, rtol=1e-12, atol=1e-12)
        assert_close(prediction.var, expected.var, rtol=1e-6, atol=0)


def test_change_in_a_tenth_of_the_calls_predicts_the_total():
    old_inputs = torch.randn(40, 512, 3).double().unbind()
    new_inputs = [1.2 * x + 0.5 for x in old_inputs]
    expected = compute_moments(torch.cat(new_inputs))
    assert_close(list_predictions(old_inputs, new_inputs)[3], expected, rtol=0, atol=0.02)


def test_outlier_in_one_call_is_not_extrapolated_to_the_others():
    old_inputs = torch.randn(40, 512, 3).double().unbind()
    new_inputs = [x.clone() for x in old_inputs]
    new_inputs[0][0] = 1e4
    expected = compute_moments(torch.cat(new_inputs))
    prediction = list_predictions(old_inputs, new_inputs)[0]
    assert_close(prediction.var, expected.var, rtol=0.01, atol=0)
    assert_close(prediction.mean, expected.mean, rtol=0, atol=0.1)
