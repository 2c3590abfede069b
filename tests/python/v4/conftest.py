import functools

import pytest

import blockscale as bs
from support import v4


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return v4.write(tmp_path_factory.mktemp("tiny"), shards=3)


@pytest.fixture(scope="session")
def smallest(tmp_path_factory):
    return v4.write(tmp_path_factory.mktemp("smallest"), v4.SMALLEST)


@pytest.fixture(scope="session")
def loaded():
    """`bs.v4.load`, for models that a test leaves as they are."""
    return functools.cache(bs.v4.load)
