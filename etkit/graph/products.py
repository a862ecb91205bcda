"""The quickest float product that torch has."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, through oneDNN where torch has it: on AMD processors that is twice as fast."""
    if not torch.backends.mkldnn.is_available() or not left.numel():
        return left @ right.T
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")
