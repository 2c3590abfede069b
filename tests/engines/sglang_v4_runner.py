"""What SGLang's attention backend for V4 needs of a model runner, and batches for it."""

from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

try:
    from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
    from sglang.srt.model_executor.forward_mode import ForwardMode
except ImportError:  # before 1.0
    from sglang.srt.mem_cache.kv_index_translator import KVIndexTranslator as RunnerIds
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

PAGE, REQUESTS, CONTEXT = 256, 2, 768
SLOTS = PAGE + REQUESTS * CONTEXT  # SGLang keeps the first page for padding


def make_backend(arguments, model):
    """Each request has its pages in descending order."""
    config = ModelConfig.from_server_args(arguments)
    ratios = config.hf_config.compress_ratios
    common = {"device": "cpu", "enable_memory_saver": False}
    requests = ReqToTokenPool(REQUESTS, CONTEXT, **common)
    slots = torch.arange(PAGE, SLOTS).view(REQUESTS, -1, PAGE).flip(1).flatten(1)
    requests.req_to_token[:REQUESTS, :CONTEXT] = slots
    pool = DeepSeekV4TokenToKVPool(
        max_num_reqs=REQUESTS,
        swa_size=SLOTS,
        c4_size=SLOTS // 4,
        c128_size=SLOTS // 128,
        c4_state_pool_size=64,
        c128_state_pool_size=64,
        page_size=PAGE,
        swa_page_size=PAGE,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        compression_ratios=ratios,
        **common,
    )
    pool.register_mapping(torch.arange(SLOTS))
    allocator = SimpleNamespace(
        page_size=PAGE, hands_out_virtual_ids=False, state_id_spaces=dict, request_id_spaces=dict
    )
    memory = {"token_to_kv_pool": pool, "token_to_kv_pool_allocator": allocator, "page_size": PAGE}
    ids = RunnerIds(req_to_token=requests.req_to_token, device="cpu", **memory)
    runner = SimpleNamespace(
        model=model,
        model_config=config,
        server_args=arguments,
        device="cpu",
        dtype=torch.bfloat16,
        req_to_token_pool=requests,
        runner_ids=ids,
        kv_index_translator=ids,
        hisparse_coordinator=None,
        is_draft_worker=False,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        **memory,
    )
    return ATTENTION_BACKENDS["dsv4"](runner)


def make_batch(backend, cached, new):
    """A decode step if each request has one new token."""
    lengths = torch.tensor(cached) + torch.tensor(new)
    positions = torch.cat([torch.arange(a, a + n) for a, n in zip(cached, new, strict=True)])
    requests = torch.arange(len(new)).repeat_interleave(torch.tensor(new))
    is_decode = set(new) == {1}
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE if is_decode else ForwardMode.EXTEND,
        batch_size=len(new),
        input_ids=torch.arange(len(positions)),
        req_pool_indices=torch.arange(len(new)),
        seq_lens=lengths,
        seq_lens_cpu=lengths,
        seq_lens_sum=int(lengths.sum()),
        out_cache_loc=backend.req_to_token[requests, positions].long(),
        positions=positions,
    )
    backend.model_runner.runner_ids.bind_own_plan(batch)
    if not is_decode:
        batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu = list(cached), list(new)
        batch.extend_prefix_lens = torch.tensor(cached, dtype=torch.int32)
        batch.extend_seq_lens = torch.tensor(new, dtype=torch.int32)
        batch.extend_start_loc = batch.extend_seq_lens.cumsum(0).int() - batch.extend_seq_lens
        batch.extend_num_tokens = len(positions)
    return batch, requests
