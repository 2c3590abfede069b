import pytest
import torch

import blockscale as bs
from support.common import assert_equal, assert_sums, randn


@pytest.mark.parametrize(("rows", "splits"), [(0, None), (5, None), (70, 3)])
def test_it_matches_the_reference(device, rows, splits):
    x, w = randn(rows, 256, device=device), torch.randn(24, 256, device=device)
    products, squares = bs.prenorm_linear(x, w, splits=splits)
    if splits is not None:
        assert products.shape[0] == squares.shape[0] == splits
        products, squares = products.sum(0), squares.sum(0)
    expected = bs.reference.prenorm_linear(x, w)
    # A GPU rounds each weight to 16 bits, by up to 8e-6 of it.
    assert_sums(products, expected[0], 9 * x.double().abs() @ w.double().abs().T)
    torch.testing.assert_close(squares.double(), expected[1], rtol=2e-5, atol=0)


def test_it_compiles_whole(auto_device):
    torch.compiler.reset()
    x, w = randn(5, 64, device=auto_device), torch.randn(24, 64, device=auto_device)
    compiled = torch.compile(bs.prenorm_linear, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(x, w, splits=2), bs.prenorm_linear(x, w, splits=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": 0}, "splits must be an integer from 1 to 4096"),
        ({"out": torch.ones(2, 4).T}, "out must be contiguous"),
        ({"squares_out": torch.ones(3)}, r"squares_out must have shape \[4\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=f"^prenorm_linear: {message}"):
        bs.prenorm_linear(randn(4, 8, device="cpu"), torch.ones(2, 8), **options)
