"""A kernel that holds chosen SMs until it is released. NVRTC compiles it at its first use."""

import contextlib
import functools
import time

import torch

SOURCE = r"""
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ int sm_number() {
  int number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

// There is a block for each SM. None leaves before all have come, or two might take the same one.
extern "C" __global__ void hold(volatile int* states, const volatile int* released, int* arrived,
                                int seconds) {
  const unsigned long long end = nanoseconds() + seconds * 1000000000ULL;
  atomicAdd(arrived, 1);
  while (atomicAdd(arrived, 0) < gridDim.x && nanoseconds() < end) __nanosleep(1000);
  volatile int* state = states + sm_number();
  if (*state != WANTED) return;
  *state = HELD;
  __threadfence_system();
  while (*released == 0 && nanoseconds() < end) __nanosleep(50000);
  *state = FREE;
}

#ifdef CLUSTER
// The pause makes later clusters take whichever SMs are left.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) locate(int* sms) {
  sms[blockIdx.x] = sm_number();
  __nanosleep(blockIdx.x * 997 % 5000);
}
#endif
"""
FREE, WANTED, HELD = range(3)
_MOST_SMS = 1024
_SECONDS = 10  # after which it ends by itself


@functools.cache
def _kernel(name, **macros):
    macros |= {"FREE": FREE, "WANTED": WANTED, "HELD": HELD}
    options = [f"-D{macro}={value}" for macro, value in macros.items()]
    return torch.cuda._compile_kernel(SOURCE, name, nvcc_options=options)


@functools.cache
def sm_groups():
    """The SMs that can share a cluster, the largest group first."""
    gpu = torch.cuda.get_device_properties()
    group_of = {sm: frozenset([sm]) for sm in range(gpu.multi_processor_count)}
    for size in (7, 8) if gpu.major >= 9 else ():
        sms = torch.empty(4096, size, dtype=torch.int32, device="cuda")
        _kernel("locate", CLUSTER=size)(grid=(sms.numel(), 1, 1), args=[sms], shared_mem=47 << 10)
        for cluster in set(map(frozenset, sms.tolist())):
            joined = frozenset().union(*(group_of[sm] for sm in cluster))
            group_of |= dict.fromkeys(joined, joined)
    return sorted(map(sorted, set(group_of.values())), key=lambda group: (-len(group), group))


def half_of_the_sms(is_scattered):
    """Half of each group, or else the smallest groups whole."""
    sms = [sm for group in sm_groups() for sm in group]
    return sms[1::2] if is_scattered else sms[len(sms) // 2 :]


def happens(condition, seconds):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(1e-4)
    return True


@contextlib.contextmanager
def holding(sms, stream):
    """The SMs are held from the start of the block to its end, or it fails.

    The kernel takes all their shared memory, of which any other block needs some. Whatever waits
    for an idle GPU, as the loading of a kernel may, has to come first.
    """
    gpu, kernel = torch.cuda.get_device_properties(), _kernel("hold")
    kernel.set_shared_memory_config(gpu.shared_memory_per_block_optin)
    states, released = (torch.zeros(n, dtype=torch.int32).pin_memory() for n in (_MOST_SMS, 1))
    states[sms] = WANTED
    arguments = [states, released, torch.zeros(1, dtype=torch.int32, device="cuda"), _SECONDS]
    torch.cuda.synchronize()

    def all_are_held():
        return bool((states[sms] == HELD).all())

    grid, size = (gpu.multi_processor_count, 1, 1), gpu.shared_memory_per_block_optin
    kernel(grid=grid, args=arguments, shared_mem=size, stream=stream)
    try:
        assert happens(all_are_held, _SECONDS), "the holder did not get its SMs"
        yield
        assert all_are_held(), "the holder ran out of time, so the host must have waited for it"
    finally:
        released.fill_(1)
        torch.cuda.synchronize()
