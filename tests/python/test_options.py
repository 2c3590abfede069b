import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blockscale as bs
from support.common import assert_equal, randn, random_fp4

DEFAULTS = {"backend": "auto", "batch_invariant": False, "num_sms": None}


@pytest.fixture(autouse=True)
def _defaults(monkeypatch):
    monkeypatch.delenv("BLOCKSCALE_BACKEND", raising=False)
    monkeypatch.delenv("BLOCKSCALE_BATCH_INVARIANT", raising=False)
    with bs.options(**DEFAULTS):
        yield


def test_only_named_options_change_and_none_restores_the_defaults():
    bs.set_options(num_sms=8)
    bs.set_options(backend="portable")
    assert bs.get_options() == {"backend": "portable", "batch_invariant": False, "num_sms": 8}
    assert bs.build_info().cpu_instruction_set == "portable"
    bs.set_options()
    assert bs.get_options() == DEFAULTS


def test_a_block_restores_them_after_an_error():
    with pytest.raises(KeyError), bs.options(batch_invariant=True):
        {}[bs.get_options().batch_invariant]
    assert bs.get_options() == DEFAULTS


def test_other_threads_see_them():
    with ThreadPoolExecutor(1) as pool, bs.options(num_sms=3):
        assert pool.submit(bs.get_options).result().num_sms == 3


def test_compiled_code_sees_them(auto_device):
    torch.compiler.reset()
    x = randn(64, 8192, device=auto_device).float()
    w = bs.pack(random_fp4("nvfp4", 128, 8192, device=auto_device))
    compiled = torch.compile(bs.linear, fullgraph=True, backend="aot_eager")
    compiled(x, w)
    for change in ({"batch_invariant": True}, {"backend": "portable"}, {"num_sms": 2}):
        with bs.options(**change), torch.compiler.set_stance("fail_on_recompile"):
            assert_equal(compiled(x, w), bs.linear(x, w))
    with bs.options(batch_invariant=True):
        assert_equal(compiled(x, w)[:1], bs.linear(x[:1], w))


@pytest.mark.parametrize(
    "change", [{"backend": "fast"}, {"num_sms": 0}, {"num_sms": 2.5}, {"batch_invariant": "no"}]
)
def test_a_bad_option_changes_nothing(change):
    with pytest.raises(ValueError, match=f"set_options: {next(iter(change))} must"):
        bs.set_options(**{"backend": "portable", **change})
    assert bs.get_options() == DEFAULTS


def test_the_environment_gives_the_defaults(monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_BACKEND", "portable")
    monkeypatch.setenv("BLOCKSCALE_BATCH_INVARIANT", "1")
    code = "import blockscale as bs; print(*bs.get_options().values())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "portable True None\n"
    )
    monkeypatch.setenv("BLOCKSCALE_BACKEND", "quick")
    with pytest.raises(
        ValueError, match="BLOCKSCALE_BACKEND must be auto or portable, got 'quick'"
    ):
        bs.set_options()
