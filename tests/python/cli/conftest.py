import pytest

from support.models import save_with_tokenizer, small_model


@pytest.fixture
def source(tmp_path):
    return save_with_tokenizer(tmp_path / "source", small_model("llama"))
