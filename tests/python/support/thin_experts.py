"""Layers of the formats and sizes that Hopper's kernels for thin layers take."""

import dataclasses

import torch

import blockscale as bs
from support.common import randn
from support.experts import Layer, random_layer, reshuffled
from support.shared_expert import packed, random_shared


@dataclasses.dataclass
class Whole:
    """A layer with its router and shared expert."""

    layer: Layer
    router: bs.Router
    shared: tuple | None

    def x(self, tokens):
        return randn(tokens, self.router.weight.shape[1], device=self.router.weight.device)

    def route(self, x, ids=None):
        options = {f.name: getattr(self.router, f.name) for f in dataclasses.fields(self.router)}
        logits = bs.linear(x, options.pop("weight"), out_dtype=torch.float32)
        return bs.route(logits, **options, ids=ids)

    def __call__(self, x, **options):
        options = {"shared": self.shared, **self.layer.options, **options}
        return bs.routed_moe(x, *self.layer.packed, self.router, **options)

    def check(self, x, ids=None, **options):
        """For our routing: near a tie, the reference's may differ."""

        def call(x):
            x = x.contiguous()
            expected = self.layer.expected(x, *self.route(x, ids), shared=self.shared, **options)
            return self(x, ids=ids, **options), expected

        self.layer.assert_rows(map(call, reshuffled(x)), self.shared)


def random_whole(device, shared="fp8", experts=7, hidden=512, widths=(128, 256), **routing):
    layer = random_layer(
        ("mxfp4", "fp8"), experts, hidden, widths[0], device, activation=bs.SwiGLU(3.0)
    )
    count = routing.pop("all_experts", experts)
    own = {"top_k": 3, "score": "sqrtsoftplus", "scale": 1.5}
    own["bias"] = torch.rand(count, device=device) / 4
    router = bs.Router(randn(count, hidden, device=device) * hidden**-0.5, **own | routing)
    if shared is not None:
        shared = packed(random_shared(shared, hidden, widths[1], device), "fp8", "halves")
    return Whole(layer, router, shared)


def kernel_call(device, tokens, shared, **sizes):
    """Some of the router's experts are foreign."""
    whole = random_whole(device, shared, all_experts=9, **sizes)
    whole.check(whole.x(tokens))
