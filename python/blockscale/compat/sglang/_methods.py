"""Our methods for SGLang's experts.

They name no runner, so SGLang gives them plain routing with this rank's numbers for the experts,
whichever runner it has chosen for the model.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.deepep import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
)
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

import blockscale as bs
from blockscale.compat._engine_experts import EngineExperts, Gating, Scheme
from blockscale.compat._engine_policy import tritons_rows
from blockscale.compat.sglang._probes import experts_probe, packing, routed_scale

BLOCKS = {"mxfp4": 32, "nvfp4": 16, "fp8": 128}
_TYPES = {"mxfp4": (torch.int8, torch.float8_e8m0fnu), "nvfp4": (torch.uint8, torch.float8_e4m3fn)}


class ExpertsMethod(FusedMoEMethodBase):
    """`input_scale` names a parameter that is only loaded: activations do not become NVFP4."""

    def __init__(
        self, scheme: Scheme, gating: Gating, input_format: str, input_scale: str | None = None
    ) -> None:
        self.experts = EngineExperts(scheme, input_format, gating.gate_up)
        self._activation = gating.activation
        self._input_scale = input_scale
        # All ranks must agree on this, so it cannot wait for what "fastest" finds in the weights.
        self.sends_fp8 = input_format != "bf16" and scheme.format == "mxfp4"

    def _types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the checkpoint's codes and scales, which the loader must copy without converting."""
        return _TYPES[self.experts.scheme.format]

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """SGLang's own methods would pad them for their kernels."""
        scheme, width = self.experts.scheme, intermediate_size_per_partition
        block, (code_type, scale_type) = BLOCKS[scheme.format], self._types()
        first = (
            (width, hidden_size, ())
            if self.experts.gate_up is None
            else (2 * width, hidden_size, (2,))
        )

        def add(name: str, values: torch.Tensor, **own: Any) -> None:
            layer.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
            vars(getattr(layer, name)).update(attributes | own)

        for name, (rows, columns, parts) in (("w13", first), ("w2", (hidden_size, width, ()))):
            codes = torch.zeros(num_experts, rows, columns // 2, dtype=code_type)
            add(f"{name}_{scheme.codes}", codes)
            scales = torch.zeros(num_experts, rows, columns // block, dtype=torch.uint8)
            add(f"{name}_{scheme.scales}", scales.view(scale_type), quant_method="block")
            for last in filter(None, (scheme.global_scale, self._input_scale)):
                ones = torch.ones(num_experts, *parts, dtype=torch.float32)
                add(f"{name}_{last}", ones, quant_method="tensor")
            if layer.with_bias:
                add(f"{name}_{scheme.bias}", torch.zeros(num_experts, rows, dtype=params_dtype))

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """There is none."""

    def process_weights_after_loading(self, layer: Any) -> None:
        with packing(layer, lambda: experts_probe(layer, self.experts, self._activation)):
            self.experts.pack(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.experts.unpack(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        if not dispatch_output.format.is_standard():
            return self._apply_after_deep_ep(layer, dispatch_output)
        routing = dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise NotImplementedError(
                f"blockscale: the plug-in does not run routing in the format {routing.format}; "
                "set BLOCKSCALE_EXPERTS to nothing, to leave the experts with SGLang"
            )
        y = self.experts.run(
            layer,
            dispatch_output.hidden_states,
            routing.topk_weights,
            routing.topk_ids,
            self._activation,
            scale=routed_scale(layer),
        )
        return StandardCombineInput(hidden_states=y)

    def _apply_after_deep_ep(self, layer: Any, received: Any) -> Any:
        """Here the model applies the routed scaling factor, once the results are back."""
        x, scales = received.hidden_states, received.hidden_states_scale
        x = x if scales is None else bs.QTensor("fp8", x, scales)
        ids, weights = received.topk_ids, received.topk_weights
        if received.format.is_deepep_normal():
            y = self.experts.run(layer, x, weights, ids, self._activation)
            return DeepEPNormalCombineInput(y, ids, weights)
        y = self.experts.run_masked(
            layer, x, received.masked_m, self._activation, expected_rows=received.expected_m
        )
        return DeepEPLLCombineInput(y, ids, weights)


class GptOssExpertsMethod(ExpertsMethod):
    """Its loader gives ranks whole blocks, and leaves zeros where the last ones get fewer."""

    def _types(self) -> tuple[torch.dtype, torch.dtype]:
        return torch.uint8, torch.uint8

    def create_weights(  # type: ignore[override]
        self, *, intermediate_size_per_partition: int, **options: Any
    ) -> None:
        width = intermediate_size_per_partition + -intermediate_size_per_partition % BLOCKS["mxfp4"]
        super().create_weights(intermediate_size_per_partition=width, **options)


class Fp8ExpertsMethod(ExpertsMethod):
    """Triton's kernel and ours both read the checkpoint's layout, so a call goes to the faster."""

    def __init__(self, scheme: Scheme, gating: Gating, stock: Any) -> None:
        super().__init__(scheme, gating, "fp8")
        self._stock = stock

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        self._stock.create_weights(*arguments, **options)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self._stock.create_moe_runner(layer, moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._stock.process_weights_after_loading(layer)
        super().process_weights_after_loading(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._stock.restore_weights_before_loading(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        least, most = (
            rows * layer.num_local_experts
            for rows in tritons_rows(layer.intermediate_size_per_partition)
        )
        is_tritons = least < dispatch_output.topk_output.topk_ids.numel() < most
        if is_tritons and not bs.get_options().batch_invariant:
            return self._stock.apply(layer, dispatch_output)
        return super().apply(layer, dispatch_output)
