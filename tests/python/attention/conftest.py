import pytest

from support.sparse import random_problem


@pytest.fixture(params=["2x8", "3x64", "40x24", "150x128", "290x8"])
def sized(request, device):
    """Makes problems of tokens x heads, in each size for which a GPU may have another plan."""
    tokens, heads = map(int, request.param.split("x"))
    if device == "cpu" and tokens > 3:
        pytest.skip("only a GPU takes many tokens in another way")

    def make(lengths=(128, 330) if device == "cuda" else (128, 70), **options):
        return random_problem(tokens, heads, lengths, device, **options)

    return make
