"""Counts the keys that the indexer selects differently at its two precisions.

Queries, keys and head weights are standard normal. The precisions differ only on Hopper.
"""

import torch

import blockscale as bs

ROWS, HEADS, KEY_SIZE = 1024, 64, 128


def differing_keys(context: int, k: int, device: str) -> torch.Tensor:
    """For each row, how many of the exact selection the fast one lacks."""
    q = torch.randn(ROWS, HEADS, KEY_SIZE, device=device).to(torch.float8_e4m3fn)
    keys = bs.quantize_fp8(torch.randn(context, KEY_SIZE, device=device), pow2_scales=True)
    weights = torch.randn(ROWS, HEADS, device=device)
    starts = torch.zeros(ROWS, dtype=torch.int32, device=device)
    exact, fast = (
        bs.indexer.select(q, keys, weights, starts, starts + context, k, precision=precision)
        for precision in ("exact", "fast")
    )
    both = torch.cat([exact, fast], dim=1).sort().values
    return k - (both.diff() == 0).sum(dim=1)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("context     k  mean  most  rows that differ")
    for context in (16384, 131072) if device == "cuda" else (4096,):
        for k in (512, 1024, 2048):
            counts = differing_keys(context, k, device).float()
            share = (counts > 0).float().mean()
            print(f"{context:7} {k:5} {counts.mean():5.2f} {counts.max():5.0f} {share:5.0%}")


if __name__ == "__main__":
    main()
