"""Times `vllm serve`, with its default settings, as a client on loopback sees it."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPResponse
from statistics import median
from typing import IO, Any

from blockscale.bench.serving._plan import SCORED_TOKENS, Figures, Plan, prompts

_HOST = "127.0.0.1"
_ROUNDS = 3
_FEW, _MANY = 16, 144  # new tokens
_PATIENCE = 600  # seconds of silence, in which a server may compile kernels

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Client:
    def __init__(self, plan: Plan, url: str, pid: int) -> None:
        self._plan, self._url, self.pid = plan, url, pid

    def open(self, path: str, body: object = None) -> HTTPResponse:
        """A GET, or a POST of the body as JSON."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, data, headers)
        response: HTTPResponse = _open(request, timeout=_PATIENCE)
        return response

    def is_healthy(self) -> bool:
        try:
            with self.open("/health"):
                return True
        except (urllib.error.URLError, ConnectionError):
            return False

    def complete(self, batch: list[list[int]], tokens: int, **options: Any) -> Any:
        body = {"prompt": batch, "max_tokens": tokens, "ignore_eos": True, **options}
        with self.open("/v1/completions", body) as response:
            return json.load(response)

    def _milliseconds(self, batch: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        made = self.complete(batch, tokens)["usage"]["completion_tokens"]
        if made != len(batch) * tokens:
            raise RuntimeError(f"the server made {made} tokens of {len(batch) * tokens}")
        return (time.perf_counter() - start) * 1e3

    def _step(self, batch: list[list[int]]) -> float:
        """The difference of two requests, whose prompts the server has cached."""
        self.complete(batch, _FEW)
        few, many = (
            median(self._milliseconds(batch, tokens) for _ in range(_ROUNDS))
            for tokens in (_FEW, _MANY)
        )
        return (many - few) / (_MANY - _FEW)

    def measure(self) -> Figures:
        plan = self._plan
        scored = self.complete(prompts(1, SCORED_TOKENS, 0), 1, prompt_logprobs=0)["choices"][0]
        tokens = scored["prompt_logprobs"][1:]
        fresh = prompts(1 + _ROUNDS, plan.prefill, 1)
        prefills = [self._milliseconds([prompt], 1) for prompt in fresh]
        # The last token is never taken from the cache, and with it would go a whole block.
        batch = prompts(plan.sequences[-1], plan.context + 1, 2)
        return {
            "logprobs": [next(iter(token.values()))["logprob"] for token in tokens],
            "prefill": median(prefills[1:]),
            "decode": {
                str(count): {"step": self._step(batch[:count]), "graph": None}
                for count in plan.sequences
            },
        }


def _flags(arguments: dict[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"


@contextlib.contextmanager
def serve(plan: Plan, environment: Mapping[str, str], log: IO[str]) -> Iterator[Client]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = _flags({"host": _HOST, "port": port, "skip_tokenizer_init": True} | plan.arguments)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", plan.model, *flags]
    with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
        client = Client(plan, f"http://{_HOST}:{port}", server.pid)
        try:
            while not client.is_healthy():
                if server.poll() is not None:
                    raise subprocess.CalledProcessError(server.returncode, command)
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()
