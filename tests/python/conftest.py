import pytest
import torch
from hypothesis import HealthCheck, settings

import blockscale as bs
from support.properties import Case

_CASES = 40

settings.register_profile(
    "blockscale",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.differing_executors,
    ],
)
settings.load_profile("blockscale")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail tests that need a missing GPU"
    )
    parser.addoption("--cases", type=int, default=_CASES, help="for each property test")


def pytest_generate_tests(metafunc):
    """Cuts a property test into pieces, which spread evenly over processes."""
    if "seeds" in metafunc.fixturenames:
        count = metafunc.config.getoption("--cases")
        if metafunc.definition.get_closest_marker("slow_cases"):
            count = min(count, max(count // 20, _CASES))
        seeds = range(count)
        pieces = [
            pytest.param(seeds[first : first + 50], id=f"from{first}", marks=pytest.mark.property)
            for first in seeds[::50]
        ]
        metafunc.parametrize("seeds", pieces)


def use_backend(request, name):
    device, _, backend = name.partition("-")
    if device == "cuda" and not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("no CUDA GPU")
    with bs.options(backend=backend or "auto", batch_invariant=False, num_sms=None):
        yield device
    if device == "cuda":
        torch.cuda.synchronize()
        # Tests may run in several processes at once.
        if torch.cuda.memory_reserved() > 2 << 30:
            torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", "cpu-portable", "cuda", "cuda-portable"])
def device(request):
    """Runs a test on every backend."""
    yield from use_backend(request, request.param)


@pytest.fixture(params=["cpu", "cuda"])
def auto_device(request):
    """Runs a test on the default backend of each device."""
    yield from use_backend(request, request.param)


@pytest.fixture(params=["cuda", "cuda-portable"])
def gpu(request):
    yield from use_backend(request, request.param)


@pytest.fixture
def for_each_case(device, seeds):
    def run(check):
        for seed in seeds:
            case = Case(seed, device)
            try:
                check(case)
                case.check_guards()
            except Exception as error:
                error.add_note(f"The case's seed is {seed}.")
                raise

    return run


@pytest.fixture(params=["nvfp4", "mxfp4"])
def format(request):
    return request.param


@pytest.fixture(params=["nvfp4", "mxfp4", "fp8"])
def any_format(request):
    return request.param


@pytest.fixture(params=["mxfp4", "fp8"])
def fp8_format(request):
    """The formats of weights that FP8 tensor cores take."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
