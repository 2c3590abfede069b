"""Times the way from a started PyTorch to blockscale's first result. Run it in a fresh process."""

import time

import torch

TOKENS, SIDE = 16, 4096


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    # This also starts CUDA, which is not blockscale's time.
    weight = torch.randn(SIDE, SIDE, device=device, dtype=torch.bfloat16)
    x = torch.randn(TOKENS, SIDE, device=device, dtype=torch.bfloat16)

    start = now()
    import blockscale as bs

    ends = {"import blockscale": now()}
    quantized = bs.quantize_nvfp4(weight)
    ends["quantize"] = now()
    packed = bs.pack(quantized)
    ends["pack"] = now()
    y = bs.linear(x, packed)
    ends["first linear"] = now()

    print(f"{TOKENS} x {SIDE} x {SIDE} in NVFP4, on {device}")
    previous = start
    for part, end in ends.items():
        print(f"{part:<18}{(end - previous) * 1e3:9.1f} ms")
        previous = end
    print(f"{'total':<18}{(previous - start) * 1e3:9.1f} ms")

    expected = bs.reference.linear(x, quantized)
    error = float((y - expected).norm() / expected.norm())
    if not error < 2.5e-3:
        raise SystemExit(f"the result differs from the reference by {error:.1e}")


if __name__ == "__main__":
    main()
