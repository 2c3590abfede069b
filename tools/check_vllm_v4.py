"""Checks V4's whole layer in a real vLLM on a Hopper GPU, beside vLLM alone.

Four layers of V4-Flash and an MTP layer, with random weights, go through the scenes of
vllm_v4_scenes.py. An error is the mean distance of log-probabilities from the float64 reference.
"""

import argparse
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import vllm_v4_scenes as played
from torch import Tensor

import blockscale as bs
from blockscale.bench import _random_v4
from blockscale.bench._random_weights import write

SIZES = _random_v4.Sizes(layers=4, hash_layers=1, vocabulary=16160, mtp_layers=1)
RUNS = ("vllm", "vllm-drafts", played.RESTARTED, "ours", "ours-drafts", "invariant")
STEPS = ("write", "reference", *RUNS, "report")
BOUND = 1.1  # on our error over vLLM's
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Result = dict[str, Any]  # of one scene in one run


@functools.cache
def _reader(model: Path) -> Callable[[str], Tensor | bs.QTensor]:
    checkpoint = bs.Checkpoint(model)
    return functools.cache(lambda name: checkpoint.weight(name).to(DEVICE))


def reference(model: Path, ids: list[int]) -> Tensor:
    """The log-probabilities that follow each token but the last. All runs share them on disk."""
    path = model / "reference" / hashlib.sha256(repr(ids).encode()).hexdigest()
    if not path.exists():
        config = json.loads((model / "config.json").read_text())
        logits = bs.reference.v4.logits(torch.tensor(ids, device=DEVICE), _reader(model), config)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        torch.save(logits[:-1].log_softmax(1).float().cpu(), draft)
        draft.rename(path)
    table: Tensor = torch.load(path, mmap=True)
    return table


def _errors(folder: Path, scene: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Of the prompts' positions, and of the decoded ones."""
    texts = played.texts(folder).values()
    parts: dict[str, list[Tensor]] = {}
    for (_, part), scores in scene["scores"].items():
        ids, tokens = scores["ids"], torch.tensor(scores["tokens"])
        text = next((text for text in texts if text[: len(ids)] == ids), ids)
        table = reference(folder / scene["weights"], text)[: len(ids) - 1][-len(tokens) :]
        distances = (torch.tensor(scores["logprobs"]) - table.gather(1, tokens)).abs()
        parts.setdefault(part, []).append(distances.mean(1))
    joined = {part: torch.cat(each) for part, each in sorted(parts.items(), reverse=True)}
    return {
        part: {"positions": len(each), "mean": float(each.mean()), "worst": float(each.max())}
        for part, each in joined.items()
    }


def _differences(scene: dict[str, Any], alone: dict[tuple[str, str], Any]) -> int:
    """The values whose bits are not those of the same text alone."""
    return sum(
        int((torch.tensor(scores["logprobs"]) != torch.tensor(alone[key]["logprobs"])).sum())
        for key, scores in scene["scores"].items()
    )


def results(folder: Path, run: str) -> dict[str, Result]:
    """Of the scenes that the run finished."""
    path = folder / run / "results.json"
    if path.exists():
        saved: dict[str, Result] = json.loads(path.read_text())
        return saved
    scenes = {file.stem: torch.load(file) for file in (folder / run).glob("*.pt")}
    alone: dict[tuple[str, str], Any] = {}
    for name in scenes.keys() & {"single", "chunked"}:
        alone |= scenes[name]["scores"]
    found = {}
    for name, scene in scenes.items():
        found[name] = {key: scene[key] for key in ("has_happened", "evidence")}
        found[name]["errors"] = _errors(folder, scene)
        if run == "invariant" and scene["weights"] == "model":
            found[name]["differences"] = _differences(scene, alone)
    if found:
        path.write_text(json.dumps(found, indent=1))
    return found


def write_models(folder: Path) -> None:
    for seed, name in enumerate(("model", "other")):
        shutil.rmtree(folder / name, ignore_errors=True)
        write(folder / name, _random_v4.config(SIZES), _random_v4.shards(SIZES), seed)


def write_references(folder: Path) -> None:
    for name, ids in played.texts(folder).items():
        reference(folder / "model", ids)
        if name in played.RELOADED:
            reference(folder / "other", ids)


def play(folder: Path, run: str) -> None:
    """A run that fails is not the end: the report names the scenes that it lacks."""
    shutil.rmtree(folder / run, ignore_errors=True)
    (folder / run).mkdir()
    command = [sys.executable, played.__file__, str(folder), run]
    if not run.startswith("vllm"):
        command = [sys.executable, "-m", "blockscale", "run", *command]
    is_invariant = {"VLLM_BATCH_INVARIANT": str(int(run == "invariant"))}
    subprocess.run(command, env=os.environ | is_invariant, check=False)
    results(folder, run)


def _judge(title: str, ours: Result | None, theirs: Result | None) -> bool:
    if ours is None or theirs is None:
        print(f"FAIL {title} {'our' if ours is None else 'the other'} engine did not finish it")
        return False
    differences = ours.get("differences")
    is_sound = ours["has_happened"] and theirs["has_happened"] and not differences
    notes = [ours["evidence"], "" if differences is None else f"{differences} values differ"]
    if theirs["evidence"] != ours["evidence"]:
        notes.append(f"vLLM: {theirs['evidence']}")
    verdicts = []
    for part, own in ours["errors"].items():
        other = theirs["errors"][part]
        verdicts.append(is_sound and own["mean"] <= BOUND * other["mean"])
        print(
            f"{'pass' if verdicts[-1] else 'FAIL'} {title} {part:6} {own['positions']:9}",
            *(f"{side['mean']:.4f} ({side['worst']:.2f})" for side in (own, other)),
            f"{own['mean'] / other['mean']:5.3f}",
            "; ".join(filter(None, notes)),
        )
    return all(verdicts)


def report(folder: Path) -> bool:
    print(f"{'':33} positions {'ours (worst)':13} {'vLLM (worst)':13} ratio")
    found = {run: results(folder, run) for run in RUNS}
    theirs = found["vllm"] | found["vllm-drafts"] | found[played.RESTARTED]
    verdicts = [
        _judge(f"{run:11} {name:10}", found[run].get(name), theirs.get(name))
        for run in RUNS
        if not run.startswith("vllm")
        for name in (scene.__name__ for scene in played.scenes(run))
    ]
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models and the results, about 7 GB")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="by default, all")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    for step in arguments.steps:
        if step == "write":
            write_models(folder)
        elif step == "reference":
            write_references(folder)
        elif step in RUNS:
            play(folder, step)
        elif not report(folder):
            sys.exit(1)


if __name__ == "__main__":
    main()
