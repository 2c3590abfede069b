"""A vLLM worker as `blockscale run` starts one on an H100, without the engine around it."""

# The order of imports matters.
# ruff: noqa: E402, I001

import contextlib
import copy
import os
import sys
import tempfile

import pytest
import torch

import fake_deep_ep
from blockscale.cli._run import environment

os.environ |= environment() | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
os.environ["BLOCKSCALE_V4"] = "layer"
sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
fake_deep_ep.install()

from h100 import DEVICE
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

load_general_plugins()
registry._run_in_subprocess = lambda inspect: inspect()  # which would not see an H100


def skip_without_the_v4_layer():
    pytest.importorskip("vllm", minversion="0.36")


def engine_config(model, **arguments):
    defaults = {"skip_tokenizer_init": True, "max_model_len": 1024}
    return EngineArgs(str(model), **defaults | arguments).create_engine_config()


def quant_config(method, settings):
    return get_quantization_config(method).from_config(copy.deepcopy(settings))


@contextlib.contextmanager
def worker(config, rank=0, store=None):
    parallel = config.parallel_config
    with (
        tempfile.TemporaryDirectory() as folder,
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        DEVICE,
    ):
        ranks = parallel.world_size_across_dp
        torch.distributed.init_process_group(
            "gloo", f"file://{store or folder + '/store'}", rank=rank, world_size=ranks
        )
        distributed.init_distributed_environment(
            parallel.world_size, rank % parallel.world_size, local_rank=0, backend="gloo"
        )
        distributed.initialize_model_parallel(parallel.tensor_parallel_size)
        workspace.init_workspace_manager(DEVICE)
        try:
            yield config
        finally:
            workspace.reset_workspace_manager()
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def finish(config, model):
    """What vLLM does between loading a model and running it."""
    loader_utils.process_weights_after_loading(model, config.model_config, DEVICE)


def reload_weights(config, model, load):
    """In the mode that VLLM_RELOAD_MODE chose when the model was finished."""
    reload.start_reload(model)
    loaded = load()
    reload.finish_reload(model, config.model_config, DEVICE)
    assert direct.reloads_directly(model) == (os.environ["VLLM_RELOAD_MODE"] == "direct")
    return loaded
