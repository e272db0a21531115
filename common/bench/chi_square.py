"""Decides whether random draws follow a distribution."""

import torch
from torch import Tensor

FEWEST_IN_A_CLASS = 10  # the test needs about so many draws a class, so the rarer ids form one class


def chi_square(ids: Tensor, P: Tensor) -> float:
    """Pearson's test: the chance that true draws from P [V] stray from it as far as `ids` do."""
    seen, expected = ids.cpu().bincount(minlength=len(P)).double(), len(ids) * P.cpu()
    if seen[expected == 0].any():
        return 0.0
    common = expected >= FEWEST_IN_A_CLASS
    seen, expected = (torch.cat([x[common], x[~common].sum(0, keepdim=True)]) for x in (seen, expected))
    terms = ((seen - expected) ** 2 / expected)[expected > 0]
    freedom = torch.tensor(max(len(terms) - 1, 1), dtype=torch.float64)
    return float(torch.special.gammaincc(freedom / 2, terms.sum() / 2))
