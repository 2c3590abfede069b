import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tiny_models import write_llama

    return write_llama(tmp_path_factory.mktemp("llama") / "model")


@pytest.fixture(scope="session")
def v4(tmp_path_factory):
    from tiny_models import write_v4

    return write_v4(tmp_path_factory.mktemp("v4") / "model")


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
