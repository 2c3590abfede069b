"""The collectives that vLLM leaves to NCCL, over gloo. Its all-to-all manager is its own."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

import fake_deep_ep


class GlooCommunicator(DeviceCommunicatorBase):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
            self.all2all_manager.get_handle = lambda _: fake_deep_ep.Buffer(self.cpu_group)

    def all_gatherv(self, tensors, dim=0, sizes=None):
        gathered = [None] * self.world_size
        dist.all_gather_object(gathered, tensors, self.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        total = self.all_reduce(tensor.float()).to(tensor.dtype)
        return total.split(sizes, dim)[self.rank_in_group]

    def dispatch(self, *arguments, **options):
        return self.all2all_manager.dispatch(*arguments, **options)

    def combine(self, *arguments, **options):
        return self.all2all_manager.combine(*arguments, **options)
