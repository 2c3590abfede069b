import pytest

from support.sparse import random_problem


@pytest.fixture(params=[(2, 8), (3, 64), (40, 24), (150, 128), (290, 8)], ids=str)
def sized(request, device):
    """Makes problems of sparse attention, in each size for which a GPU may have another plan."""
    tokens, heads = request.param
    if device == "cpu" and tokens > 3:
        pytest.skip("only a GPU takes many tokens in another way")

    def make(lengths=(128, 330) if device == "cuda" else (128, 70), **options):
        return random_problem(tokens, heads, lengths, device, **options)

    return make
