"""Fills the peers' caches on disk from several processes, since a kernel compiles for seconds."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent import futures

import torch

from blockscale.bench._case import Rival

_WORKER_BYTES = 3 << 29  # a CUDA context, and small operands


def _warm(job: Callable[[torch.device], None], device: torch.device) -> str | None:
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            job(device)
            if device.type == "cuda":
                torch.cuda.synchronize()
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()
    return None


def warm(rivals: dict[str, Rival], device: torch.device) -> dict[str, str]:
    """Returns the failures, by the same labels. Such kernels get another try when first called."""
    jobs = {label: rival.warm for label, rival in rivals.items() if rival.warm is not None}
    if not jobs:
        return {}
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 8 * _WORKER_BYTES
    workers = max(min(len(os.sched_getaffinity(0)), len(jobs), free // 2 // _WORKER_BYTES), 1)
    room = free - workers * _WORKER_BYTES
    waiting = sorted(jobs, key=lambda label: -rivals[label].warm_bytes)
    running: dict[futures.Future[str | None], str] = {}
    failures = {}
    with futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        try:
            while waiting or running:
                for label in list(waiting):
                    rival = rivals[label]
                    if not running or (len(running) < workers and rival.warm_bytes <= room):
                        running[pool.submit(_warm, jobs[label], device)] = label
                        waiting.remove(label)
                        room -= rival.warm_bytes
                for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    reason, label = done.result(), running.pop(done)
                    room += rivals[label].warm_bytes
                    if reason is not None:
                        failures[label] = reason
        except futures.BrokenExecutor:
            failures["; ".join(running.values())] = "a process died while these were compiling"
    return failures
