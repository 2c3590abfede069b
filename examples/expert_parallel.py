"""One expert layer spread over several ranks, checked against the same layer on one.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if there is a GPU for each local rank, and else gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist

import blockscale as bs

EXPERTS, HIDDEN, WIDTH, TOP_K = 16, 512, 256, 4


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"start this with torchrun --standalone --nproc-per-node 2 {__file__}")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # the same weights everywhere; a server would load only its own
    gate_up = bs.quantize_mxfp4(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) * HIDDEN**-0.5).to(device)
    down = bs.quantize_mxfp4(torch.randn(EXPERTS, HIDDEN, WIDTH) * WIDTH**-0.5).to(device)
    mine = slice(EXPERTS * rank // ranks, EXPERTS * (rank + 1) // ranks)
    activation = bs.SwiGLU(limit=10.0)
    experts = bs.Experts(gate_up[mine], down[mine], activation=activation, first_expert=mine.start)
    layer = bs.distributed.ExpertParallel(experts)

    torch.manual_seed(1 + rank)  # each rank has its own tokens
    x = torch.randn(5 + 3 * rank, HIDDEN, dtype=torch.bfloat16, device=device)
    logits = torch.randn(len(x), EXPERTS, device=device)
    weights, ids = bs.route(logits, TOP_K, "sqrtsoftplus", scale=1.5)
    y = layer(x, weights, ids).float()

    whole = bs.Experts(gate_up, down, activation=activation)(x, weights, ids).float()
    error = float((y - whole).norm() / whole.norm())
    print(f"rank {rank} on {device}: {len(x)} tokens, error {error:.1e}\n", end="")
    dist.destroy_process_group()
    if not error < 1e-3:
        raise SystemExit(f"rank {rank} differs from a single process")


if __name__ == "__main__":
    main()
