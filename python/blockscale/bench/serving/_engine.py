"""Times the steps of an engine in this process, and the CUDA graph inside a decode step.

usage: python -m blockscale.bench.serving._engine PLAN_AS_JSON FIGURES.json
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from blockscale.bench.serving._plan import SCORED_TOKENS, Figures, Plan, prompts

_ROUNDS, _STEPS, _REPLAYS = 3, 32, 16
_SETTLING_STEPS = 16  # the clock recovers from the prompts
_MOST_NEW_TOKENS = 1024


def _milliseconds(call: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / repeats

    return median(once() for _ in range(_ROUNDS))


class Engine:
    """It compiles and captures only what the plan needs, and caches no prefix."""

    def __init__(self, plan: Plan) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its graphs are within reach
        import vllm

        arguments = {
            "skip_tokenizer_init": True,
            "max_model_len": 2 * max(plan.prefill, plan.context, SCORED_TOKENS),
            "max_num_seqs": plan.sequences[-1],
            "max_num_batched_tokens": plan.prefill,
            "enable_prefix_caching": False,
            "compilation_config": {"cudagraph_capture_sizes": plan.sequences},
            "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        }
        self._plan, self._sampling = plan, vllm.SamplingParams
        self.llm = vllm.LLM(plan.model, **arguments | plan.arguments)

    def _generate(self, length: int, seed: int, **options: Any) -> Any:
        prompt = {"prompt_token_ids": prompts(1, length, seed)[0]}
        sampling = self._sampling(max_tokens=1, detokenize=False, **options)
        return self.llm.generate([prompt], sampling, use_tqdm=False)[0]

    def logprobs(self) -> list[float]:
        scored = self._generate(SCORED_TOKENS, 0, prompt_logprobs=0).prompt_logprobs
        return [next(iter(token.values())).logprob for token in scored[1:]]

    def prefill(self) -> float:
        self._generate(self._plan.prefill, 1)
        return _milliseconds(lambda: self._generate(self._plan.prefill, 1), 1)

    def _graph_milliseconds(self) -> float | None:
        """Replays those of one step, which only write the same entries again."""
        replay = torch.cuda.CUDAGraph.replay
        with mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
        ) as spy:
            self.llm.llm_engine.step()
        graphs = [call.args[0] for call in spy.call_args_list]
        return _milliseconds(lambda: [g.replay() for g in graphs], _REPLAYS) if graphs else None

    def decode(self) -> Figures:
        """Each batch keeps the sequences of the one before."""
        engine, plan = self.llm.llm_engine, self._plan
        sampling = self._sampling(max_tokens=_MOST_NEW_TOKENS, ignore_eos=True, detokenize=False)
        waiting = prompts(plan.sequences[-1], plan.context, 2)
        names: list[str] = []
        figures = {}
        for count in plan.sequences:
            for number in range(len(names), count):
                names.append(f"decode-{number}")
                engine.add_request(names[-1], {"prompt_token_ids": waiting[number]}, sampling)
            for _ in range(_MOST_NEW_TOKENS):
                if len(engine.step()) == count:
                    break
            for _ in range(_SETTLING_STEPS):
                engine.step()
            step = _milliseconds(engine.step, _STEPS)
            if len(engine.step()) != count:
                raise RuntimeError(f"vLLM's cache does not hold {count} sequences at once")
            figures[str(count)] = {"step": step, "graph": self._graph_milliseconds()}
        engine.abort_request(names)
        while engine.has_unfinished_requests():
            engine.step()
        return figures

    def measure(self) -> Figures:
        return {"logprobs": self.logprobs(), "prefill": self.prefill(), "decode": self.decode()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(Engine(Plan(**json.loads(sys.argv[1]))).measure()))
