"""What each of four processes does for tests/python/v4/test_v4_ranks.py."""

import datetime

import torch
import torch.distributed as dist

import blockscale as bs

PROMPT = 22
IDS = torch.randint(512, (2, PROMPT + 2), generator=torch.Generator().manual_seed(2))


def results(model, seed=0):
    state, experts = model.new_state(*IDS.shape), model.layers[1].experts
    logits = torch.cat([model(part, state) for part in IDS.split([PROMPT, 1, 1], 1)], 1)
    torch.manual_seed(seed)
    sampled = model.generate(IDS[:, :2], 3, temperature=1.0)
    torch.manual_seed(0)
    return {
        "logits": logits,
        "greedy": model.generate(IDS[:, :PROMPT], 2),
        "sampled": sampled,
        "noise": model.generate(IDS[:, :1], 3, temperature=1e30),
        "expert_bytes": sum(w.nbytes for w in (experts.gate_up, experts.down, *experts.shared)),
    }


def with_own_collectives(folder):
    calls = []

    def all_reduce(part):
        calls.append("reduce")
        dist.all_reduce(total := part.clone())
        return total

    def all_gather(part):
        calls.append("gather")
        dist.all_gather(parts := [torch.empty_like(part) for _ in range(4)], part)
        return torch.cat(parts, 1)

    collectives = {"all_reduce": all_reduce, "all_gather": all_gather}
    model = bs.v4.load(folder, "cpu", group=dist.group.WORLD, **collectives)
    return {"replaced": model(IDS[:, :PROMPT], model.new_state(*IDS.shape)), "calls": calls}


def run(rank, place, folder, indivisible):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{place}/store", datetime.timedelta(minutes=2), 4, rank)
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    saved = with_own_collectives(folder)
    for group in (pair, dist.group.WORLD):
        saved[group.size()] = results(bs.v4.load(folder, "cpu", group=group), seed=rank)
    try:
        bs.v4.load(indivisible, "cpu", group=dist.group.WORLD)
    except ValueError as error:
        saved["refusal"] = str(error)
    torch.save(saved, place / f"{rank}.pt")
    dist.destroy_process_group()
