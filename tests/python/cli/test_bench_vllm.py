"""`blockscale bench-vllm`, against a small server that stands for vLLM's."""

import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
import torch

from support.models import command

SERVER = """
import http.server, json, os, sys

flags = dict(flag.partition("=")[::2] for flag in sys.argv[3:])
if sys.argv[2] == "broken":
    sys.exit("no such model")
# Each side shows in its log-probabilities how it was started.
logprob = -1 - 0.5 * ("BLOCKSCALE_UNDER_RUN" in os.environ) - 2 * ("--moe-backend" in flags)
assert flags["--tensor-parallel-size"] == "2" and "--no-enable-prefix-caching" in flags

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, answer=None):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        scores = [None] + [{token: {"logprob": logprob}} for token in body["prompt"][0][1:]]
        usage = {"completion_tokens": len(body["prompt"]) * body["max_tokens"]}
        self.do_GET({"choices": [{"prompt_logprobs": scores}], "usage": usage})

http.server.HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""
ENGINE = '{"tensor_parallel_size": 2, "enable_prefix_caching": false}'


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    main = tmp_path / "vllm" / "entrypoints" / "cli" / "main.py"
    main.parent.mkdir(parents=True)
    main.write_text(SERVER)
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm-1.dist-info").mkdir()
    (tmp_path / "vllm-1.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


def test_each_side_is_served_as_it_should_be(vllm, tmp_path):
    result = command(
        *("bench-vllm", "model", "--server", "--engine", ENGINE, "--sequences", "2,1"),
        *("--against", "vllm", "--against", "marlin-experts", "--json", tmp_path / "out.json"),
    )
    assert result.exit_code == 0, result.output
    sides = json.loads((tmp_path / "out.json").read_text())["sides"]
    assert {side: set(figures["logprobs"]) for side, figures in sides.items()} == {
        "blockscale": {-1.5},
        "vllm": {-1},
        "marlin-experts": {-3},
    }
    assert list(sides["vllm"]["decode"]) == ["1", "2"]
    assert re.search(r"differ by\W+0.500\W+1.500", result.output)


def test_a_side_that_fails_leaves_its_log(vllm):
    result = command("bench-vllm", "broken", "--server")
    assert result.exit_code == 1
    log = Path(re.search(r"blockscale failed, and (\S+) says why", result.output)[1])
    assert log.read_text() == "no such model\n"
    log.unlink()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sequences", "1,0"], "give counts like"),
        (["--engine", "[1]"], "no JSON object"),
        (["--engine", "{"], "no JSON object"),
        (["--against", "sglang"], "is not one of"),
    ],
)
def test_bad_options_are_named(arguments, message):
    result = command("bench-vllm", "whole", *arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_it_says_what_the_machine_lacks(vllm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "needs a CUDA GPU" in command("bench-vllm", "whole").output
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "needs vLLM" in command("bench-vllm", "whole").output
    monkeypatch.setenv("BLOCKSCALE_UNDER_RUN", "1")
    assert "cannot be under `blockscale run`" in command("bench-vllm", "whole").output
