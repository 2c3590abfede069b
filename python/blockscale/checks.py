"""Argument checks for code that wraps blockscale's calls, so that its errors read like theirs."""

from blockscale._checks import bad, check_choice, check_count, check_fits, check_tensor

__all__ = ["bad", "check_choice", "check_count", "check_fits", "check_tensor"]
