"""A vLLM engine with the tiny V4, and what its results must be."""

# ruff: noqa: E402
from vllm_support import DEVICE, skip_without_the_v4_layer

skip_without_the_v4_layer()

import contextlib
import functools
import json

import torch
import vllm

import blockscale as bs
import cpu_engine

ARGUMENTS = cpu_engine.ARGUMENTS | {
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 192,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 12, 32]},
    "kernel_config": {"enable_jit_warmup": False},
}


def prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed + length)
    return torch.randint(512, (length,), generator=generator, device="cpu").tolist()


@torch.inference_mode()
def _share_rope(config, model):
    """vLLM's angles differ from ours in their last bits, which is enough to change FP8 codes."""
    assert model._decoders
    for module in model.modules():
        if hasattr(module, "rotary_emb"):
            rope = config.compressed_rope if module.compress_ratio > 1 else config.plain_rope
            theirs = module.rotary_emb.cos_sin_cache
            ours = rope.table(len(theirs), DEVICE)
            assert (ours - theirs).abs().max() < 1e-3
            theirs.copy_(ours)


class Engine:
    def __init__(self, folder, input_format="fastest", **arguments):
        self.folder, self.own = folder, bs.v4.load(folder, DEVICE, input_format=input_format)
        self.llm = vllm.LLM(str(folder), **ARGUMENTS | arguments)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.llm.apply_model(functools.partial(_share_rope, self.own._network.config))

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.model_runner

    def run(self, prompts, new_tokens=5, *, apart=0, **options):
        """Each prompt arrives `apart` steps after the one before."""
        engine, results = self.llm.llm_engine, {}
        sampling = vllm.SamplingParams(
            max_tokens=new_tokens, temperature=0, logprobs=0, detokenize=False, **options
        )
        for number, ids in enumerate(prompts):
            engine.add_request(str(number), {"prompt_token_ids": ids}, sampling)
            for _ in range(apart):
                results |= {each.request_id: each for each in engine.step()}
        while engine.has_unfinished_requests():
            results |= {each.request_id: each for each in engine.step()}
        return [results[str(number)] for number in range(len(prompts))]

    def errors(self, results):
        """Of log-probabilities, against `bs.v4`'s own model with each sequence alone."""
        errors = []
        for result in results:
            ids = torch.tensor([result.prompt_token_ids + list(result.outputs[0].token_ids)])
            scored = (result.prompt_logprobs or [None])[1:] + result.outputs[0].logprobs
            got = torch.tensor([next(iter(each.values())).logprob for each in scored])
            logits = self.own(ids[:, :-1].to(DEVICE), self.own.new_state(1, ids.shape[1]))[0]
            expected = logits.bfloat16().float().log_softmax(1).cpu().gather(1, ids[0, 1:, None])
            errors.append((got - expected[-len(got) :, 0]).abs())
        return torch.cat(errors)

    def assert_exact(self, results):
        """Under `batch_invariant`, only vLLM's head may round a logit the other way."""
        errors = self.errors(results)
        assert errors.max() < 2**-5 + 1e-3
        assert errors.median() < 1e-4


@contextlib.contextmanager
def engine(folder, **arguments):
    with bs.options(batch_invariant=True):
        running = Engine(folder, **arguments)
        try:
            yield running
        finally:
            running.llm.llm_engine.engine_core.shutdown()


def reference_draft(folder, ids):
    """The float64 logits of the first draft, after all of `ids` but the last were the prompt."""
    checkpoint, config = bs.Checkpoint(folder), json.loads((folder / "config.json").read_text())
    count, reference = config["num_hidden_layers"], bs.reference

    def read(name):
        return checkpoint.weight(name.replace(f"layers.{count}.", "mtp.0.")).to(DEVICE)

    def projected(name, x):
        normed = reference.rmsnorm(x, read(f"mtp.0.{name}norm"), 1e-6)[0].bfloat16()
        return reference.linear(normed, read(f"mtp.0.{name}_proj"), out_dtype=torch.bfloat16)

    ids = torch.tensor(ids, device=DEVICE)
    streams, following = read("embed")[ids[:-1]][:, None].repeat(1, 4, 1), read("embed")[ids[1:]]
    following[0] = 0
    for number in range(count):
        streams = reference.v4.layer(streams, ids[:-1], read, config, number).bfloat16()
    streams = projected("h", streams.flatten(0, 1)).view_as(streams)
    streams += projected("e", following)[:, None]
    streams = reference.v4.layer(streams, ids[1:], read, config, count).bfloat16()
    mixing = (read(f"mtp.0.hc_head_{part}") for part in ("fn", "scale", "base"))
    x = reference.hyper.head(streams[-1:], *mixing, norm_weight=read("mtp.0.norm"))
    return reference.linear(x.bfloat16(), read("head"))[0]
