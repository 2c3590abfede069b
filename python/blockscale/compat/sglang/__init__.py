"""The plug-in for SGLang. docs/sglang.md says what it runs, and what it leaves to the engine."""

from blockscale.compat._engine_hooks import check_hooks
from blockscale.compat.sglang._hooks import HOOKS


def install(untested: str | None) -> None:
    check_hooks(HOOKS)
    # These modules subclass SGLang's classes, so a release that lacks one must be told apart first.
    from blockscale.compat.sglang._install import install_hooks

    install_hooks(untested)
