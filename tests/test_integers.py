"""Calibration's arithmetic, against plain float64."""

import pytest
import torch
from hypothesis import given, settings, strategies

from etkit.quantize.gptq import Inputs
from etkit.quantize.integers import EIGHT_BITS, SEVEN_BITS, Rows
from etkit.quantize.schemes import Scheme

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)
sizes = strategies.integers(1, 300)


def values(rows):
    return rows.levels.double() * rows.scales


@pytest.mark.parametrize("left_largest", [SEVEN_BITS, EIGHT_BITS])
@pytest.mark.parametrize("right_largest", [7, SEVEN_BITS, EIGHT_BITS])
@seeded
@given(sizes, sizes, sizes)
def test_a_product_is_exact_at_the_largest_levels(left_largest, right_largest, rows, terms, columns):
    """Sums of two such products overflow the 16 bits in which a processor without VNNI adds them."""
    torch.manual_seed(terms)
    left = Rows.of(torch.randn(rows, terms).sign(), left_largest)
    right = Rows.of(torch.randn(columns, terms).sign(), right_largest)
    assert torch.allclose(left.times(right).double(), values(left) @ values(right).T, rtol=1e-6, atol=1e-9)


def test_the_products_for_processors_with_vnni_are_the_same(monkeypatch):
    torch.manual_seed(0)
    left, right = Rows.of(torch.randn(70, 90)), Rows.of(torch.randn(50, 90))
    monkeypatch.setattr("etkit.quantize.integers._HAS_VNNI", True)
    assert torch.allclose(left[20:].times(right).double(), values(left)[20:] @ values(right).T, rtol=1e-6, atol=1e-9)


@seeded
@given(sizes, sizes)
def test_columns_are_rounded_as_the_rows_of_the_transpose(rows, columns):
    torch.manual_seed(rows)
    matrix = torch.randn(rows, columns) * torch.rand(columns)
    rounded, expected = Rows.of_columns(matrix, SEVEN_BITS), Rows.of(matrix.T, SEVEN_BITS)
    assert torch.equal(rounded.levels, expected.levels) and torch.equal(rounded.scales, expected.scales)
    assert ((values(rounded) - matrix.T).abs() <= 0.5001 * rounded.scales).all()


@pytest.mark.parametrize("width", [2, 32, 70, 224, 1100])
@pytest.mark.parametrize("is_corrected", [False, True])
def test_gptq_gives_the_levels_of_its_definition(width, is_corrected):
    """Each input in turn is rounded, and those still to come are fitted anew by least squares."""
    torch.manual_seed(width)
    channels = Rows.of(torch.randn(width, 12) @ torch.randn(12, 500) + torch.randn(width, 500), SEVEN_BITS)
    x, weight = values(channels), torch.randn(8, width)
    wanted = x.float() @ torch.randn(500, 8) * 5 if is_corrected else None
    result = Inputs(channels).quantize(weight, Scheme(4), wanted)

    gram = x @ x.T
    inverse = torch.linalg.inv(gram + 0.2 * gram.diagonal().mean() * torch.eye(width))
    fitted = weight.double() + ((inverse @ wanted.double()).T if is_corrected else 0)
    for j in gram.diagonal().argsort(descending=True).tolist():
        nearest = (fitted[:, j] / result.scales[:, 0]).clamp(-8, 7)
        assert ((result.levels()[:, j] - nearest).abs() <= 0.501).all()
        column = inverse[j] / inverse[j, j]
        fitted -= torch.outer(fitted[:, j] - result.dequantized()[:, j], column)
        inverse.addr_(inverse[j].clone(), column, alpha=-1)
