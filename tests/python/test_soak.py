"""The client and the judgement of tools/soak_vllm.py, without a server."""

import dataclasses
import importlib
import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

QUIET = {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}
COUNTS = {
    "time_to_first_token_seconds_count": 90,
    "request_success_total": 80,
    "num_preemptions_total": 5,
    "prefix_cache_hits_total": 512,
}
SIZES = {"GPU tensors": 2000, "GPU allocator": 3000, "host": 4000}
SCORES = [(-0.0).hex(), (-1.5).hex()]


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("soak_vllm")


@pytest.mark.parametrize(
    ("changes", "faults", "failure"),
    [
        ({}, [], None),
        ({"mebibytes": SIZES | {"GPU allocator": 3020, "host": 4020}}, [], None),
        ({}, ["HTTP 500"], "1 faults, first: HTTP 500"),
        ({"metrics": QUIET | COUNTS | {"num_preemptions_total": 0}}, [], "0 preemptions"),
        ({"metrics": QUIET | COUNTS | {"prefix_cache_hits_total": 0}}, [], "0 tokens from"),
        ({"metrics": QUIET | COUNTS | {"request_success_total": 90}}, [], "0 requests aborted"),
        ({"metrics": QUIET | COUNTS | {"kv_cache_usage_perc": 0.001}}, [], "left in the sched"),
        ({"mebibytes": SIZES | {"GPU tensors": 2002}}, [], "GPU tensors"),
        ({"mebibytes": SIZES | {"GPU allocator": 3200}}, [], "GPU allocator"),
        ({"mebibytes": SIZES | {"host": 4100}}, [], "host"),
        ({"scores": [(0.0).hex(), SCORES[1]]}, [], "1 of the fixed prompt's"),
    ],
)
def test_each_flaw_fails_one_verdict(soak, changes, faults, failure):
    cold = soak.Reading(QUIET, dict.fromkeys(SIZES, 0), SCORES)
    warm = soak.Reading(QUIET | COUNTS, SIZES, SCORES)
    verdicts = soak.judge([cold, warm, dataclasses.replace(warm, **changes)], faults)
    failed = [text[: len(failure or text)] for has_passed, text in verdicts if not has_passed]
    assert failed == ([failure] if failure else [])


def token(logprob):
    return {"choices": [{"logprobs": {"token_logprobs": [logprob]}}]}


@pytest.mark.parametrize(
    ("events", "is_aborted", "fault"),
    [
        ([token(-1.0), token(0.0)], False, None),
        ([token(-1.0), token(-1.0), {"error": "never read"}], True, None),
        ([token(-1.0)], False, "1 tokens of 2 came"),
        ([token(-1.0)], True, "1 tokens of 2 came"),
        ([token(-1.0)] * 3, False, "3 tokens of 2 came"),
        ([token(-1.0), token(None)], False, "a log-probability is not finite"),
        ([token(float("nan")), token(-1.0)], True, "a log-probability is not finite"),
        ([token(-1.0), {"error": "dead"}], False, "the server answered dead"),
    ],
)
def test_a_stream_must_bring_its_tokens(soak, events, is_aborted, fault):
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    client = SimpleNamespace(open=lambda *_: io.BytesIO(text.encode()))
    assert soak.send(client, soak.Request([1], 2, 0.0, is_aborted)) == fault
