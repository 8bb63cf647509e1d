"""`merge_moments` compared with the moments of the concatenated shards."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bn.moments import merge_moments
from tests.support.oracles import compute_moments


@given(st.lists(st.integers(0, 6), max_size=5), st.sampled_from([0, 1e6]))
def test_merged_moments_equal_those_of_the_concatenation(sizes, offset):
    torch.manual_seed(0)
    x = torch.randn(sum(sizes) + 2, 3, dtype=torch.float64) + offset
    merged = merge_moments([compute_moments(shard) for shard in x.split([*sizes, 2])])
    assert_close(merged, compute_moments(x))
    assert_close(merged.unbiased_var, x.var(0))
