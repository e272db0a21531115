"""The checks and layouts that several public functions share."""

import kernel_cookbook as kc
from kernel_cookbook.inputs import MAX_EXTENT, check_extents, padded_rows

import pytest
import torch

LONG = MAX_EXTENT + 1


def ones(*shape, dtype=torch.float16):
    """Takes no memory, whatever the shape."""
    return torch.ones((), dtype=dtype).expand(shape)


def int8_rows(rows, K):
    return ones(rows, K, dtype=torch.int8), ones(rows)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: kc.matmul(ones(1, LONG), ones(LONG, 1)), "a"),
        (lambda: kc.matmul(ones(1, 1), ones(1, LONG)), "b"),
        (lambda: kc.linear(ones(2**16, 2**15, 1), ones(1, 1)), "x"),
        (lambda: kc.linear(ones(1, 1), ones(LONG, 1)), "weight"),
        (lambda: kc.rms_norm(ones(LONG), ones(LONG)), "x"),
        (lambda: kc.layer_norm_linear(ones(1), ones(1), ones(1), ones(LONG, 1)), "weight"),
        (lambda: kc.scaled_linear(*int8_rows(1, LONG), *int8_rows(1, LONG)), "x_q"),
        (lambda: kc.quantize_weight(ones(1, LONG), bits=4), "weight"),
    ],
)
def test_a_dimension_that_32_bits_cannot_count_is_refused(call, name):
    with pytest.raises(ValueError, match=f"^{name} .* rows or columns"):
        call()


def test_the_limit_is_on_rows_and_columns_and_not_on_elements():
    check_extents(x=ones(MAX_EXTENT, MAX_EXTENT))
    with pytest.raises(ValueError, match="split it"):
        check_extents(x=ones(MAX_EXTENT, LONG))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float8_e4m3fn])
def test_rows_are_padded_with_zeros_only_if_they_must_be(dtype):
    x = torch.ones(2, 3).to(dtype)
    padded = padded_rows(x, 4)
    assert (padded.dtype, padded.float().tolist()) == (dtype, [[1, 1, 1, 0]] * 2)
    assert padded_rows(padded, 4) is padded
