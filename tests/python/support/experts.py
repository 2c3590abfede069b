import dataclasses
import itertools
import statistics

import torch

import blockscale as bs
from blockscale._ops.shared_expert import shared_input_format
from support.common import random_weight, unit_weight

# A weight format, and what its inputs become.
PAIRINGS = [
    ("nvfp4", "bf16"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "bf16"),
    ("mxfp4", "fp8"),
    ("mxfp4", "nvfp4"),
    ("fp8", "bf16"),
    ("fp8", "fp8"),
    ("fp8", "nvfp4"),
]
MAIN_PAIRINGS = [("nvfp4", "bf16"), ("mxfp4", "bf16"), ("mxfp4", "fp8"), ("fp8", "fp8")]
_FEW_ROWS, _POOLED_ROWS = 8, 32


@dataclasses.dataclass
class Layer:
    """Experts in the plain layout and packed, with the options that all calls share."""

    gate_up: bs.QTensor
    down: bs.QTensor
    input_format: str
    layout: str = "halves"
    options: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        order = self.layout if _is_gated(self.options) else None
        self.packed = (
            bs.pack(self.gate_up, input_format=self.input_format, gate_up=order),
            bs.pack(self.down, input_format=self.input_format),
        )

    def moe(self, x, weights, ids, **options):
        return bs.moe(x, *self.packed, weights, ids, **self.options, **options)

    def masked(self, x, counts, **options):
        return bs.masked_moe(x, *self.packed, counts, **self.options, **options)

    def expected(self, x, *routing, **options):
        function = bs.reference.moe if len(routing) == 2 else bs.reference.masked_moe
        options = {"layout": self.layout, "input_format": self.input_format, **options}
        if isinstance((shared := options.get("shared") or [None])[0], bs.PackedWeight):
            options["shared"] = [w.unpack() for w in shared]
            options["shared_layout"] = shared[0].spec.gate_up or "halves"
            options["shared_input_format"] = shared[0].input_format
        return function(x, self.gate_up, self.down, *routing, **self.options, **options)

    def check(self, x, weights, ids, **options):
        def call(x):
            return self.moe(x, weights, ids, **options), self.expected(x, weights, ids, **options)

        self.assert_rows(map(call, reshuffled(x)), options.get("shared"))

    def check_masked(self, x, counts, **options):
        is_used = torch.arange(x.shape[1], device=counts.device) < counts[:, None]

        def call(x):
            out = torch.full(x.shape, 7.0, dtype=torch.bfloat16, device=counts.device)
            self.masked(x, counts, out=out, **options)
            assert (out[~is_used] == 7).all()
            return out[is_used], self.expected(x, counts)[is_used]

        self.assert_rows(map(call, reshuffled(x)))

    def assert_rows(self, trials, shared=None):
        """`trials` gives results and expected values without end, each time for another x.

        The reference rounds x and h as we do, but a value near a tie may go the other way. If that
        is a row's largest, its scale and so all its roundings change: one row can be off by the
        format's whole noise. That is rare, so the median row gets a tight bound, and a call with
        too few rows for a median is repeated. FP8 experts' sums pass through bfloat16, which makes
        it common; their median may reach the noise of two E4M3 roundings, 2.7% * sqrt(2).

        With a `shared` expert, the bounds are those of whichever pairing rounds more.
        """
        bounds = {"bf16": (4e-3, 6e-3), "fp8": (1e-2, 0.08), "nvfp4": (4e-3, 0.3)}
        pairings = [(self.down.format, self.input_format)]
        if shared is not None:
            pairings.append((shared[1].format, shared_input_format(shared[1], self.input_format)))
        typical, worst = map(max, zip(*(bounds[each] for _, each in pairings), strict=True))
        pool = []
        for number, (got, expected) in enumerate(trials):
            assert got.shape == expected.shape
            sizes = expected.norm(dim=-1)
            errors = (got.double() - expected).norm(dim=-1) / sizes.clamp(min=1e-30)
            assert (errors <= worst).all(), f"{errors.max()} in row {int(errors.argmax())}"
            pool += errors[sizes > 0].tolist()
            if not pool:
                return  # all rows are zeros, exactly
            if len(pool) > (_FEW_ROWS if number == 0 else _POOLED_ROWS):
                break
        median = statistics.median_low(pool)
        is_fp8 = ("fp8", "fp8") in pairings
        assert median <= (0.04 if is_fp8 else typical), f"the median row is off by {median}"


def _is_gated(options):
    return options.get("activation", bs.SwiGLU).is_gated


def reshuffled(x):
    """x, and then x with its columns in ever new orders."""
    yield x
    for seed in itertools.count():
        order = torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(seed))
        if isinstance(x, bs.QTensor):
            data = x.data.view(torch.uint8)[..., order].view(x.data.dtype)
            yield bs.QTensor(x.format, data, x.scales, x.global_scale, x.block)
        else:
            yield x[..., order]


def _unit_variance(format, *shape, device):
    w = random_weight(format, *shape, device=device)
    if shape[0] > 0:
        w.global_scale /= w[0].dequantize().std() * shape[-1] ** 0.5
    return w


def random_layer(pairing, experts, hidden, width, device, layout="halves", biases=False, **options):
    format, input_format = pairing
    rows = 2 * width if _is_gated(options) else width
    if biases:
        options["gate_up_bias"] = torch.randn(experts, rows, device=device).bfloat16()
        options["down_bias"] = torch.randn(experts, hidden, device=device)
    gate_up = _unit_variance(format, experts, rows, hidden, device=device)
    down = _unit_variance(format, experts, hidden, width, device=device)
    return Layer(gate_up, down, input_format, layout, options)


def constant_layer(pairing, gate, up, device, experts=1, **options):
    """With an x of 128 ones, the gates and ups have these values, and down is the identity."""
    format, input_format = pairing
    gate_up = unit_weight(format, experts, 256, 128, device=device)
    sums = torch.tensor([gate, up], device=device).repeat_interleave(128)
    gate_up.global_scale = (sums / 128).expand(experts, 256)
    down = unit_weight(format, experts, 128, 128, device=device)
    eye = torch.eye(128, dtype=torch.uint8, device=device)
    down.data.view(torch.uint8)[:] = (
        eye * 0x38 if format == "fp8" else eye[:, ::2] * 2 + eye[:, 1::2] * 32
    )
    return Layer(gate_up, down, input_format, options=options)


def random_routing(tokens, experts, top_k, device):
    ids = torch.rand(tokens, experts, device=device).topk(top_k).indices.int()
    return torch.rand(tokens, top_k, device=device) + 0.1, ids


def error(got, expected):
    return float((got.double() - expected).norm() / expected.norm().clamp(min=1e-30))
