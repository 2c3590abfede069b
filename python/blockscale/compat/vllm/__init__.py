"""The plug-in for vLLM. docs/engines.md says what it runs, and what it leaves to the engine."""

from blockscale.compat._engine_hooks import check_hooks
from blockscale.compat.vllm._hooks import HOOKS


def install(untested: str | None) -> None:
    check_hooks(HOOKS)
    # These modules subclass vLLM's classes, so a release that lacks one must be told apart first.
    from blockscale.compat.vllm._install import install_hooks

    install_hooks(untested)
