import importlib.metadata

import pytest


def pytest_ignore_collect(collection_path):
    """Only vLLM 0.36 gets V4's whole layer."""
    is_of_the_layer = collection_path.name.startswith("test_vllm_v4")
    return (is_of_the_layer and not importlib.metadata.version("vllm").startswith("0.36.")) or None


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from vllm_support import write_llama

    return write_llama(tmp_path_factory.mktemp("llama") / "model")


@pytest.fixture
def vllm_arguments():
    return {}


@pytest.fixture
def vllm_config(llama, vllm_arguments):
    """A worker, for layers that tests build themselves."""
    from vllm_support import engine_config, worker

    with worker(engine_config(llama, **vllm_arguments)) as config:
        yield config


@pytest.fixture(params=["layerwise", "direct"])
def reload_mode(request, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)
