"""`blockscale info`."""

import torch

import blockscale as bs


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return (
            f"CPU, {torch.get_num_threads()} threads, {bs.build_info().cpu_instruction_set} kernels"
        )
    gpu = torch.cuda.get_device_properties(device)
    if not bs.build_info().has_cuda:
        kernels = "not usable: this build has no CUDA kernels"
    elif gpu.major < 8:
        kernels = "not usable: compute capability 8.0 is needed"
    elif bs.uses_hopper_kernels(device):
        kernels = "wgmma kernels"
    else:
        kernels = "portable mma.sync kernels"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {kernels}"


def info() -> None:
    """Show the build, the devices, and the kernels that each would run."""
    cuda = "with" if bs.build_info().has_cuda else "without"
    print(f"blockscale {bs.__version__}, {cuda} CUDA kernels")
    print(f"PyTorch {torch.__version__}")
    print("options:", ", ".join(f"{name}={value}" for name, value in bs.get_options().items()))
    print("cpu:", describe_device(torch.device("cpu")))
    for index in range(torch.cuda.device_count()):
        print(f"cuda:{index}:", describe_device(torch.device("cuda", index)))
    if not torch.cuda.is_available():
        print("cuda: PyTorch sees no GPU")
