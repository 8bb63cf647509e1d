"""Predict a layer's pooled input moments while an update pass measures its calls again."""

import torch

from bn.moments import Moments, merge_moments

PRIOR_VALUE_COUNT = 128  # a change that is measured on this many values is half trusted
# The layers before this one improve during the pass, so earlier calls count for less.
EARLIER_CALL_WEIGHT = 0.25


class Extrapolation:
    """Starts from `total`, the pooled moments of all the calls in a verification pass.

    The calls that were measured again are known exactly. The remaining calls are assumed to have
    changed as those did, by a shift of the mean and a factor on the variance.
    """

    def __init__(self, total: Moments, eps: float) -> None:
        # Means are relative to `origin`, so that a constant channel keeps a variance of 0.
        self.origin, self.eps = total.mean, eps
        self.shift, self.factor = torch.zeros_like(total.mean), torch.ones_like(total.var)
        self.estimate = self.remaining = total._replace(mean=self.shift)
        self.measured = self.remaining._replace(n=0)

    def replace_call(self, old: Moments, new: Moments) -> Moments:
        """Return the predicted total, now that one call's moments have changed to `new`."""
        old, new = (moments._replace(mean=moments.mean - self.origin) for moments in (old, new))
        self.correct_change(self.apply_change(old), new)
        self.remaining = merge_moments([self.remaining, old._replace(n=-old.n)])  # subtracts it
        self.measured = merge_moments([self.measured, new])
        self.estimate = merge_moments([self.measured, self.apply_change(self.remaining)])
        return self.estimate._replace(mean=self.estimate.mean + self.origin)

    def apply_change(self, moments: Moments) -> Moments:
        return Moments(moments.mean + self.shift, moments.var.clamp(min=0) * self.factor, moments.n)

    def correct_change(self, expected: Moments, actual: Moments) -> None:
        """Move `shift` and `factor` toward one call's evidence, by a bounded step."""
        gain = actual.n / (actual.n + PRIOR_VALUE_COUNT + EARLIER_CALL_WEIGHT * self.measured.n)
        pooled_var = self.estimate.var + self.eps
        scale = torch.maximum(pooled_var, (expected.var + actual.var) / 2)  # larger for an outlier
        self.shift = self.shift + gain * (actual.mean - expected.mean) * (pooled_var / scale).sqrt()
        self.factor = self.factor * (gain * (actual.var - expected.var) / scale).exp()
