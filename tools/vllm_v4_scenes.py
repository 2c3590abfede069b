"""Takes one vLLM engine through the scenes of check_vllm_v4.py, and saves its log-probabilities.

usage: vllm_v4_scenes.py FOLDER RUN
"""

import collections
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

PAGE, STEP_TOKENS, NEW_TOKENS = 256, 512, 256
BEST = 16  # the likeliest tokens that are scored at each position, besides the one that follows
# "long" has more entries than the indexer selects. "edge" decodes its first entry of 128 tokens.
PROMPTS = {"short": 20, "edge": 122, "first": 300, "twin": 290}
PROMPTS |= {"middle": 700, "fork": 521, "long": 2290}
# By default vLLM keeps a window only at a prompt's last whole page, and where it has seen prompts
# part. The first to part from a finished prompt at an earlier page finds nothing cached.
SHARED = {"twin": ("first", PAGE), "fork": ("middle", 2 * PAGE)}
RELOADED = ("short", "edge", "middle")
# vLLM 0.36 alone hangs on the GPU once it has reloaded V4, so this run starts from the new weights.
RESTARTED = "vllm-restarted"
GRAPH_TOKENS = 32
ARGUMENTS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "max_model_len": 16384,
    "max_num_seqs": 8,
    "max_num_batched_tokens": STEP_TOKENS,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.02,  # only the free memory that vLLM insists on
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}
PLAIN = {
    "enable_trace_replay": True,  # so that all engines decode the same tokens
    "compilation_config": {"cudagraph_capture_sizes": [1, 8, GRAPH_TOKENS]},
}
DRAFTS = {
    "speculative_config": {
        "method": "mtp",
        "num_speculative_tokens": 2,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [0.7, 0.35],
    },
    "compilation_config": {"cudagraph_capture_sizes": [3, 12, GRAPH_TOKENS]},
}


@dataclasses.dataclass
class Scores:
    """Of the last positions of one sequence."""

    ids: list[int]
    tokens: list[list[int]]  # [positions, 1 + BEST]
    logprobs: list[list[float]]


@dataclasses.dataclass
class Scene:
    scores: dict[tuple[str, str], Scores]  # by the text, and "prompt" or "decode"
    has_happened: bool = True
    evidence: str = ""
    weights: str = "model"


def texts(folder: Path) -> dict[str, list[int]]:
    """Each prompt, and the tokens that follow it."""
    vocabulary = json.loads((folder / "model/config.json").read_text())["vocab_size"]
    generator = torch.Generator().manual_seed(0)
    drawn = {
        name: torch.randint(2, vocabulary, (length + NEW_TOKENS,), generator=generator).tolist()
        for name, length in PROMPTS.items()
    }
    for name, (other, count) in SHARED.items():
        drawn[name][:count] = drawn[other][:count]
    return drawn


def _scores(ids: list[int], rows: list[dict[int, Any]]) -> Scores:
    scores = Scores(ids, [], [])
    for following, row in zip(ids[-len(rows) :], rows, strict=True):
        tokens = [following, *sorted(row, key=lambda token: -row[token].logprob)[:BEST]]
        scores.tokens.append(tokens)
        scores.logprobs.append([row[token].logprob for token in tokens])
    return scores


class Engine:
    def __init__(self, folder: Path, run: str) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its scheduler is within reach
        import vllm

        self._folder, self._texts, self._run = folder, texts(folder), run
        self._has_drafts = run.endswith("drafts")
        self._sampling = vllm.SamplingParams
        model = folder / ("other" if run == RESTARTED else "model")
        self._llm = vllm.LLM(str(model), **ARGUMENTS | (DRAFTS if self._has_drafts else PLAIN))
        self._engine = self._llm.llm_engine
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._schedule, self._scheduler.schedule = self._scheduler.schedule, self._watched_schedule
        self._steps: list[list[int]] = []  # the tokens of each request
        self._preempted = 0
        self._outputs: dict[str, Any] = {}

    def has_our_layers(self) -> bool:
        return all(self._llm.apply_model(lambda model: bool(getattr(model, "_decoders", None))))

    def _watched_schedule(self, *arguments: Any, **options: Any) -> Any:
        step = self._schedule(*arguments, **options)
        self._steps.append(list(step.num_scheduled_tokens.values()))
        self._preempted += len(step.preempted_req_ids or ())
        return step

    def _add(self, text: str, part: str = "decode", *, shares: bool = False) -> None:
        name, ids, length = f"{text} {part}", self._texts[text], PROMPTS[text]
        options: dict[str, Any] = {"max_tokens": NEW_TOKENS, "logprobs": BEST, "seed": length}
        if part == "prompt":
            options = {"max_tokens": 1, "prompt_logprobs": BEST}
        elif not self._has_drafts:
            options["trace_decode_token_ids"] = ids[length:]
        prompt = {"prompt_token_ids": ids[:length], "cache_salt": "shared" if shares else name}
        sampling = self._sampling(ignore_eos=True, detokenize=False, **options)
        self._engine.add_request(name, prompt, sampling)

    def _step(self, count: int = 1) -> None:
        for _ in range(count):
            self._outputs |= {output.request_id: output for output in self._engine.step()}

    def _finish(self) -> dict[tuple[str, str], Scores]:
        while self._engine.has_unfinished_requests():
            self._step()
        scores = {}
        for name, output in self._outputs.items():
            (text, part), ids, new = name.split(), output.prompt_token_ids, output.outputs[0]
            if part == "prompt":
                scores[text, part] = _scores(ids, output.prompt_logprobs[1:])
            else:
                scores[text, part] = _scores([*ids, *new.token_ids], new.logprobs)
        return scores

    def _one_by_one(self, names: list[str]) -> dict[tuple[str, str], Scores]:
        for text, part in itertools.product(names, ("prompt", "decode")):
            self._add(text, part)
            scores = self._finish()
        return scores

    def _cached(self, names: list[str]) -> list[int]:
        return [self._outputs[f"{text} decode"].num_cached_tokens for text in names]

    def single(self) -> Scene:
        return Scene(self._one_by_one([text for text, n in PROMPTS.items() if n <= STEP_TOKENS]))

    def chunked(self) -> Scene:
        scores = self._one_by_one([text for text, n in PROMPTS.items() if n > STEP_TOKENS])
        full = self._steps.count([STEP_TOKENS])
        return Scene(scores, full > 0, f"{full} full chunks")

    def mixed(self) -> Scene:
        for text, part in itertools.product(PROMPTS, ("decode", "prompt")):
            self._add(text, part)
            self._step(3)
        scores = self._finish()
        sizes = [sum(step) for step in self._steps if 1 in step and max(step) > 1]
        small = sum(size <= GRAPH_TOKENS for size in sizes)
        return Scene(scores, 0 < small < len(sizes), f"{len(sizes)} mixed steps, {small} in graphs")

    def prefix(self) -> Scene:
        names = ["long", "middle", "fork"]
        for text in names[:2]:
            self._add(text, "prompt", shares=True)
        self._finish()
        self._outputs.clear()
        for text in names:
            self._add(text, shares=True)
        scores, cached = self._finish(), self._cached(names)
        expected = [PROMPTS[text] // PAGE * PAGE for text in names]
        return Scene(scores, cached == expected, f"cached {cached}")

    def new_prefix(self) -> Scene:
        """One request reads a page in the step in which the other writes it."""
        names = ["first", "twin"]
        for text in names:
            self._add(text, shares=True)
        scores, cached, first = self._finish(), self._cached(names), self._steps[0]
        has_happened = cached == [0, PAGE] and len(first) == 2
        return Scene(scores, has_happened, f"cached {cached}, in a step of {first}")

    def preemption(self) -> Scene:
        """It takes the free pages away until the scheduler has to preempt."""
        for text in PROMPTS:
            self._add(text)
        while len(self._outputs) < len(PROMPTS):
            self._step()
        pool, taken = self._scheduler.kv_cache_manager.block_pool, []
        while self._preempted < len(PROMPTS) // 2 and self._scheduler.running:
            taken += pool.get_new_blocks(pool.get_num_free_blocks())
            self._step()
        pool.free_blocks(taken)
        return Scene(self._finish(), self._preempted > 0, f"{self._preempted} preempted")

    def reload(self) -> Scene:
        if self._run != RESTARTED:
            path = str(self._folder / "other")
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        return Scene(self._one_by_one(list(RELOADED)), weights="other")

    def drafts(self) -> Scene:
        self._scheduler.make_spec_decoding_stats = spy = mock.Mock(return_value=None)
        for text in ("short", "edge", "long", "middle"):
            self._add(text)
            self._step(3)
        scores = self._finish()
        seen = collections.Counter(call.kwargs["num_accepted_tokens"] for call in spy.mock_calls)
        counts = [seen[accepted] for accepted in range(3)]
        return Scene(scores, all(counts), f"0, 1 and 2 accepted: {counts}")

    def play(self) -> Iterator[tuple[str, Scene]]:
        for scene in scenes(self._run):
            self._llm.reset_prefix_cache()
            self._steps, self._preempted, self._outputs = [], 0, {}
            yield scene.__name__, scene(self)


def scenes(run: str) -> list[Callable[[Engine], Scene]]:
    if run.endswith("drafts"):
        return [Engine.drafts]
    if run == RESTARTED:
        return [Engine.reload]
    alone, prefixes = [Engine.single, Engine.chunked], [Engine.prefix, Engine.new_prefix]
    before: list[Callable[[Engine], Scene]] = [*alone, Engine.mixed, *prefixes, Engine.preemption]
    return before if run == "vllm" else [*before, Engine.reload]


def main(folder: Path, run: str) -> None:
    engine = Engine(folder, run)
    if engine.has_our_layers() == run.startswith("vllm"):
        sys.exit(f"{run}: the engine has the other side's layers")
    for name, scene in engine.play():
        torch.save(dataclasses.asdict(scene), folder / run / f"{name}.pt")
        print(f"{run}: played {name}. {scene.evidence}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
