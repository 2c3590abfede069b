"""Checks Gemma 4, Nemotron-H and DeepSeek-V4.1 in a real vLLM on a Hopper GPU, beside vLLM alone.

Both sides score the same prompts, and decode the same tokens, in CUDA graphs and outside them. An
error is the mean distance of log-probabilities from those of transformers in float32. V4.1 has no
such reference: there the sides must agree, and our indexer's logits must be the reference's.
"""

import argparse
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm_models import DEVICE, NVFP4_MODELS, VOCABULARY, write_nvfp4, write_v41

import blockscale as bs

V41 = "deepseek_v41"
SIDES = ("vllm", "ours")
STEPS = ("write", *SIDES, "report")
# What the plug-in's table must give to blockscale.
OURS = {name: {"dense NVFP4", "experts NVFP4"} for name in NVFP4_MODELS}
OURS[V41] = {"dense MXFP8", "experts MXFP4", "indexer logits"}
# From 1025 tokens on, all of V4.1's indexers select. A batch of over four decodes outside graphs.
PROMPTS, NEW_TOKENS = (1300, 700, 150, 60, 21, 9), (96, 64, 32, 32, 16, 16)
BOUND = 1.2  # on our error over vLLM's
V41_BOUND = 0.1  # on the distance between the sides. The log-probabilities spread by about 1.
LOGITS_BOUND = 1e-3  # on an indexer's error, over its largest logit
ARGUMENTS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "max_model_len": 32768,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.02,  # only the free memory that vLLM insists on
    "enable_prefix_caching": False,
    "enable_trace_replay": True,  # so that both sides decode the same tokens
    "compilation_config": {"cudagraph_capture_sizes": [1, 4]},
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}

Scores = dict[str, list[float]]  # of each token that follows, by "prompt" and "decode"


@dataclasses.dataclass
class Run:
    scores: Scores
    table: str = ""
    replays: int = 0
    logits_errors: dict[str, float] = dataclasses.field(default_factory=dict)  # by a page's keys


def texts() -> list[tuple[list[int], list[int]]]:
    """Each prompt, and the tokens that follow it."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()

    return [(draw(old), draw(new)) for old, new in zip(PROMPTS, NEW_TOKENS, strict=True)]


@torch.no_grad()
def _reference(model: Any) -> Scores:
    scores: Scores = {"prompt": [], "decode": []}
    for prompt, new in texts():
        ids = torch.tensor([prompt + new], device=DEVICE)
        table = model(ids, use_cache=False).logits[0, :-1].log_softmax(1)
        following = table.gather(1, ids[0, 1:, None])[:, 0].tolist()
        scores["prompt"] += following[: -len(new)]
        scores["decode"] += following[-len(new) :]
    return scores


def _save(path: Path, run: Run) -> None:
    path.write_text(json.dumps(dataclasses.asdict(run)))


def write(folder: Path, name: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if name == V41:
        write_v41(folder / "model")
    else:
        _save(folder / "reference.json", Run(_reference(write_nvfp4(name, folder / "model"))))


def _watch(run: Run) -> None:
    """Counts the graphs' replays, and checks the paged logits that are made outside them."""
    replay, paged_logits = torch.cuda.CUDAGraph.replay, bs.indexer.paged_logits

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        run.replays += 1
        replay(graph)

    def checked(*arguments: Any, **options: Any) -> Tensor:
        got = paged_logits(*arguments, **options)
        if not torch.cuda.is_current_stream_capturing():
            exact = bs.reference.indexer.paged_logits(*arguments)
            is_set, keys = exact.isfinite(), str(arguments[1].shape[1])
            if is_set.any():
                error = (got - exact)[is_set].abs().max() / exact[is_set].abs().max()
                worst = max(float(error.nan_to_num(1)), run.logits_errors.get(keys, 0))
                run.logits_errors[keys] = worst
        return got

    torch.cuda.CUDAGraph.replay = counted  # type: ignore[method-assign, assignment]
    bs.indexer.paged_logits = checked


def _chosen(ids: list[int], rows: list[dict[int, Any]]) -> list[float]:
    return [row[token].logprob for token, row in zip(ids, rows, strict=True)]


def play(folder: Path, side: str) -> None:
    """In this process, which is under `blockscale run` for our side."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its model is within reach
    import vllm

    llm = vllm.LLM(str(folder / "model"), **ARGUMENTS)
    table = llm.apply_model(lambda model: getattr(model, "blockscale_table", ""))[0]
    run = Run({"prompt": [], "decode": []}, table)
    _watch(run)
    sampling = functools.partial(vllm.SamplingParams, detokenize=False, ignore_eos=True)
    prompts, followers = zip(*texts(), strict=True)
    generate = functools.partial(
        llm.generate, [{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False
    )
    for output in generate(sampling(max_tokens=1, prompt_logprobs=0)):
        run.scores["prompt"] += _chosen(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
    traces = [sampling(max_tokens=len(n), trace_decode_token_ids=n, logprobs=0) for n in followers]
    for new, output in zip(followers, generate(traces), strict=True):
        run.scores["decode"] += _chosen(new, output.outputs[0].logprobs)
    _save(folder / f"{side}.json", run)


def start(folder: Path, side: str) -> None:
    """A run that fails is not the end: the report names it."""
    (folder / f"{side}.json").unlink(missing_ok=True)
    command = [sys.executable, __file__, str(folder), "--play", side]
    if side == "ours":
        command = [sys.executable, "-m", "blockscale", "run", *command]
    subprocess.run(command, check=False)


def _distance(one: Run, other: Run, part: str) -> float:
    return float((torch.tensor(one.scores[part]) - torch.tensor(other.scores[part])).abs().mean())


def _verdicts(name: str, runs: dict[str, Run]) -> list[tuple[bool, str]]:
    verdicts = [(False, f"the {side} engine did not finish") for side in SIDES if side not in runs]
    if (ours := runs.get("ours")) is None:
        return verdicts
    rows = [[cell.strip() for cell in line.split("|")] for line in ours.table.splitlines()]
    taken = {row[0] for row in rows if row[2:3] == ["blockscale"]}
    verdicts.append((taken >= OURS[name], f"ours: {', '.join(sorted(taken))}"))
    verdicts.append((ours.replays > 0, f"{ours.replays} replays of graphs"))
    if name == V41:
        errors = ours.logits_errors
        is_exact = "32" in errors and max(errors.values()) < LOGITS_BOUND
        verdicts.append((is_exact, f"errors of paged logits, by a page's keys: {errors}"))
    if (theirs := runs.get("vllm")) is None:
        return verdicts
    for part in ours.scores:
        if name == V41:
            apart = _distance(ours, theirs, part)
            verdicts.append((apart < V41_BOUND, f"{part}: the sides are {apart:.4f} apart"))
        else:
            own, other = (_distance(run, runs["reference"], part) for run in (ours, theirs))
            text = f"{part}: our error is {own:.4f}, and vLLM's {other:.4f}"
            verdicts.append((own <= BOUND * other, text))
    return verdicts


def report(folder: Path, name: str) -> bool:
    runs = {path.stem: Run(**json.loads(path.read_text())) for path in folder.glob("*.json")}
    verdicts = _verdicts(name, runs)
    for is_sound, text in verdicts:
        print("pass" if is_sound else "FAIL", f"{name:12}", text)
    return all(is_sound for is_sound, _ in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models and the results, about 5 GB")
    parser.add_argument("--models", nargs="+", choices=OURS, default=OURS, help="by default, all")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="by default, all")
    parser.add_argument("--play", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.play:
        play(arguments.folder, arguments.play)
        return
    are_sound = []
    for name in arguments.models:
        folder = arguments.folder.resolve() / name
        for step in arguments.steps:
            if step == "write":
                write(folder, name)
            elif step in SIDES:
                start(folder, step)
            else:
                are_sound.append(report(folder, name))
    sys.exit(not all(are_sound))


if __name__ == "__main__":
    main()
