"""The shapes of DeepSeek-V4's quantized layers on one GPU."""

import dataclasses

import blockscale as bs


@dataclasses.dataclass(frozen=True)
class ExpertLayer:
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: bs.Activation = dataclasses.field(default_factory=lambda: bs.SwiGLU(10.0))
    has_biases: bool = False

    @property
    def weight_shapes(self) -> list[tuple[int, int]]:
        """(N, K) of an expert's gate and up projection, and of its down projection."""
        rows = 2 * self.width if self.activation.is_gated else self.width
        return [(rows, self.hidden), (self.hidden, self.width)]


@dataclasses.dataclass(frozen=True)
class Model:
    hidden: int
    layers: dict[str, tuple[int, int]]  # (N, K)
    projection: tuple[int, int, int]  # wo_a as (G, N, K)
    expert_layer: ExpertLayer
    context: int = 32768  # a typical number of the indexer's keys


GPT_OSS = ExpertLayer(128, 4, 2880, 2880, bs.SwiGLU(7.0, 1.702, 1.0), has_biases=True)


MODELS = {
    "v4-flash": Model(
        4096,
        {
            "wq_a": (1024, 4096),
            "wkv": (512, 4096),
            "wq_a + wkv": (1536, 4096),
            "wq_b": (32768, 1024),
            "wo_a": (8192, 4096),
            "wo_b": (4096, 8192),
            "indexer wq_b": (8192, 1024),
            "gate": (2048, 4096),
            "gate + up": (4096, 4096),
            "down": (4096, 2048),
        },
        (8, 1024, 4096),
        ExpertLayer(256, 6, 4096, 2048),
    ),
    "v4-pro": Model(
        7168,
        {
            "wq_a": (1536, 7168),
            "wkv": (512, 7168),
            "wq_a + wkv": (2048, 7168),
            "wq_b": (65536, 1536),
            "wo_a": (16384, 4096),
            "wo_b": (7168, 16384),
            "indexer wq_b": (8192, 1536),
            "gate": (3072, 7168),
            "gate + up": (6144, 7168),
            "down": (7168, 3072),
        },
        (16, 1024, 4096),
        ExpertLayer(384, 6, 7168, 3072),
    ),
}
