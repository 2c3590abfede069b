"""Soaks `vllm serve`, on loopback and under `blockscale run`, and judges what it leaves behind.

Requests have random lengths, some share prefixes, some are aborted, and the cache is too small for
them. They come in rounds. After each, the idle server is measured, and a fixed prompt is scored.
Memory is compared with that after the first round, in which the server warms up.
"""

import argparse
import dataclasses
import gc
import json
import math
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from check_vllm_v4 import SIZES

from blockscale.bench import _random_v4
from blockscale.bench._random_weights import write
from blockscale.bench.serving._plan import Plan
from blockscale.bench.serving._server import Client, serve
from blockscale.cli._run import environment

ROUNDS, CLIENTS = 5, 48
LONGEST, MOST_NEW = 3000, 128  # tokens. From 2048 on, V4's indexer has to select.
ARGUMENTS: dict[str, Any] = {
    "max_model_len": 4096,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 1 << 30,
    "num_gpu_blocks_override": 1200,  # of which one request may need some 950
    "gpu_memory_utilization": 0.02,  # only the free memory that vLLM insists on
    "scheduler_reserve_full_isl": False,  # or it would rather wait than preempt
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 32, 128]},
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    "worker_extension_cls": "soak_vllm.Gauges",
    "disable_uvicorn_access_log": True,
}
# The MiB by which each may grow. Allocators keep freed memory, but a tensor that stays is a leak.
SLACK = {"GPU tensors": 1, "GPU allocator": 128, "GPU by the driver": 128, "host": 64}
_FLOOR = -9999  # what vLLM reports for a log-probability of minus infinity


class Gauges:
    """vLLM mixes this into its workers, so that they can be asked about themselves."""

    model_runner: Any

    def soak_table(self) -> str:
        return str(getattr(self.model_runner.get_model(), "blockscale_table", ""))

    def soak_memory(self) -> dict[str, int]:
        """In bytes, for this process alone. In a container the driver may not list it."""
        from vllm.third_party import pynvml

        gc.collect()
        found = {
            "GPU tensors": torch.cuda.memory_allocated(),
            "GPU allocator": torch.cuda.memory_reserved(),
        }
        try:
            pynvml.nvmlInit()
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            listed = [p for c in cards for p in pynvml.nvmlDeviceGetComputeRunningProcesses(c)]
        except pynvml.NVMLError:
            return found
        own = [p.usedGpuMemory for p in listed if p.pid == os.getpid()]
        return found | ({"GPU by the driver": own[0]} if len(own) == 1 and own[0] else {})


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    temperature: float
    is_aborted: bool  # after `new_tokens`, which may then be none


@dataclasses.dataclass(frozen=True)
class Reading:
    """Of an idle server."""

    metrics: dict[str, float]
    mebibytes: dict[str, float]
    scores: list[Any]  # the fixed prompt's, as text that keeps every bit


def draw_requests(count: int, vocabulary: int) -> list[Request]:
    draw = random.Random(0)

    def tokens(most: int) -> list[int]:
        return draw.choices(range(vocabulary), k=round(most ** draw.random()))

    prefixes = [draw.choices(range(vocabulary), k=LONGEST * n // 10) for n in range(1, 9)]
    requests = []
    for _ in range(count):
        prefix = draw.choice(prefixes) if draw.random() < 0.4 else []
        prompt, is_aborted = prefix + tokens(LONGEST - len(prefix)), draw.random() < 0.15
        at_once = is_aborted and draw.random() < 0.3  # while it waits, or in its prefill
        new_tokens = 0 if at_once else draw.randint(1, MOST_NEW)
        requests.append(Request(prompt, new_tokens, draw.choice((0.0, 1.0)), is_aborted))
    return requests


def send(client: Client, request: Request) -> str | None:
    """Returns the fault, if there is one. To abort, it hangs up."""
    body = {
        "prompt": request.prompt,
        "max_tokens": request.new_tokens + 4 * MOST_NEW * request.is_aborted,
        "temperature": request.temperature,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 0,
        "return_tokens_as_token_ids": True,
    }
    logprobs: list[float | None] = []
    try:
        with client.open("/v1/completions", body) as response:
            while not (request.is_aborted and len(logprobs) >= request.new_tokens):
                if not (line := response.readline()):
                    break
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        return f"the server answered {event['error']}"
                    logprobs += (event["choices"][0]["logprobs"] or {}).get("token_logprobs", [])
    except (OSError, HTTPException) as error:
        return f"{type(error).__name__}: {error}"
    if not all(each is not None and _FLOOR < each <= 0 for each in logprobs):
        return "a log-probability is not finite"
    count = min(len(logprobs), request.new_tokens) if request.is_aborted else len(logprobs)
    return None if count == request.new_tokens else f"{count} tokens of {request.new_tokens} came"


def _metrics(client: Client) -> dict[str, float]:
    """Summed over their labels."""
    sums: dict[str, float] = {}
    with client.open("/metrics") as response:
        for line in response.read().decode().splitlines():
            if line.startswith("vllm:"):
                name = line.removeprefix("vllm:").partition("{")[0].split()[0]
                sums[name] = sums.get(name, 0) + float(line.split()[-1])
    return sums


def _ask_workers(client: Client, method: str) -> list[Any]:
    with client.open("/collective_rpc", {"method": method}) as response:
        return list(json.load(response)["results"])


def _mebibytes(client: Client) -> dict[str, float]:
    import psutil  # which vLLM needs too

    workers = _ask_workers(client, "soak_memory")
    sums = {name: sum(worker.get(name, 0) for worker in workers) for name in workers[0]}
    server = psutil.Process(client.pid)
    usage = (process.memory_info() for process in (server, *server.children(recursive=True)))
    sums["host"] = sum(each.rss - each.shared for each in usage)
    return {name: size / 2**20 for name, size in sums.items()}


def _scores(client: Client, vocabulary: int) -> list[Any]:
    """A request for a prompt's log-probabilities takes nothing from the cache."""
    prompt = random.Random(1).choices(range(vocabulary), k=LONGEST)
    options = {"prompt_logprobs": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
    [answer] = client.complete([prompt], MOST_NEW, temperature=0, **options)["choices"]
    values = [next(iter(each.values()))["logprob"] for each in answer["prompt_logprobs"][1:]]
    values += answer["logprobs"]["token_logprobs"]
    if len(values) != LONGEST - 1 + MOST_NEW or not all(map(math.isfinite, values)):
        raise ValueError("the fixed prompt lacks log-probabilities, or some are not finite")
    return [*map(float.hex, values), *answer["logprobs"]["tokens"]]


def read(client: Client, vocabulary: int) -> Reading:
    """Aborts take a moment, and the fixed prompt has to be alone. It refreshes the gauges too."""
    for _ in range(20):
        client.complete([[0]], 1)
        if not _busy(_metrics(client)):
            break
        time.sleep(0.25)
    scores = _scores(client, vocabulary)
    return Reading(_metrics(client), _mebibytes(client), scores)


def _busy(metrics: dict[str, float]) -> dict[str, float]:
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return {name: metrics[name] for name in names if metrics[name]}


def judge(readings: list[Reading], faults: list[str]) -> list[tuple[bool, str]]:
    """The readings are from before the first round, and after each."""
    first, warm, last = readings[0], readings[1], readings[-1]
    during = {name: value - first.metrics.get(name, 0) for name, value in last.metrics.items()}
    # vLLM has no counter for requests whose clients hang up.
    aborts = during["time_to_first_token_seconds_count"] - during["request_success_total"]
    events = {
        "preemptions": during["num_preemptions_total"],
        "tokens from cached prefixes": during["prefix_cache_hits_total"],
        "requests aborted after their first token": aborts,
    }
    verdicts = [(not faults, f"{len(faults)} faults" + (f", first: {faults[0]}" if faults else ""))]
    verdicts += [(count > 0, f"{count:.0f} {what}") for what, count in events.items()]
    busy = _busy(last.metrics)
    verdicts.append((not busy, f"left in the scheduler and its cache: {busy or 'nothing'}"))
    for name in last.mebibytes:
        sizes = ", ".join(f"{each.mebibytes.get(name, math.nan):.1f}" for each in readings[1:])
        growth = last.mebibytes[name] - warm.mebibytes.get(name, math.nan)
        verdicts.append((growth <= SLACK[name], f"{name}, MiB: {sizes}; {SLACK[name]} allowed"))
    changed = max(
        sum(a != b for a, b in zip(first.scores, each.scores, strict=True)) for each in readings
    )
    verdicts.append((not changed, f"{changed} of the fixed prompt's values changed in any bit"))
    return verdicts


def soak(client: Client, count: int, vocabulary: int) -> list[tuple[bool, str]]:
    table = _ask_workers(client, "soak_table")[0]
    print(table, flush=True)
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()[2:]]
    runners = {row[2] for row in rows if row[0] == "V4 layers"} or {row[2] for row in rows[:1]}
    if runners != {"blockscale"}:
        return [(False, "the server's layers are not blockscale's")]
    requests, faults = draw_requests(count, vocabulary), list[str]()
    readings = [read(client, vocabulary)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        for number in range(ROUNDS):
            began, batch = time.perf_counter(), requests[number::ROUNDS]
            faults += filter(None, pool.map(lambda request: send(client, request), batch))
            if not client.is_healthy():
                return [(False, f"the server died, with these first faults: {faults[:3]}")]
            readings.append(read(client, vocabulary))
            sizes = {name: round(size, 1) for name, size in readings[-1].mebibytes.items()}
            seconds = time.perf_counter() - began
            print(f"{len(batch)} requests in {seconds:.0f} s; MiB: {sizes}", flush=True)
    return judge(readings, faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="if missing, four random layers of V4 are written")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--engine", type=json.loads, default={}, help="vLLM's arguments, as JSON")
    parser.add_argument("--log", type=Path, help="the server's; by default in the temporary folder")
    given = parser.parse_args()
    if given.requests < ROUNDS:
        parser.error(f"--requests must be at least {ROUNDS}, got {given.requests}")
    if not given.model.exists():
        write(given.model, _random_v4.config(SIZES), _random_v4.shards(SIZES))
        torch.cuda.empty_cache()
    config = json.loads((given.model / "config.json").read_text())
    variables = environment() | {"VLLM_SERVER_DEV_MODE": "1"}  # which lets us ask its workers
    path = [variables.get("PYTHONPATH"), str(Path(__file__).resolve().parent)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    plan = Plan(str(given.model), [], 0, 0, ARGUMENTS | given.engine)
    log_path = given.log or Path(tempfile.mkdtemp(prefix="soak-"), "server.log")
    print(f"The server's log is {log_path}", flush=True)
    with log_path.open("w") as log, serve(plan, variables, log) as client:
        try:
            verdicts = soak(client, given.requests, config.get("text_config", config)["vocab_size"])
        except (OSError, HTTPException, ValueError) as error:
            verdicts = [(False, f"the idle server failed: {type(error).__name__}: {error}")]
        for has_passed, text in verdicts:
            print("pass" if has_passed else "FAIL", text, flush=True)
    sys.exit(not all(has_passed for has_passed, _ in verdicts))


if __name__ == "__main__":
    main()
