"""One decoder layer. docs/v4.md lists its launches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checks import bad, check_choice, check_count, check_fits, check_tensor
from blockscale.v4._batch import Caches, Mixed, Paged, Pending, Queries, Tokens
from blockscale.v4._weights import (
    ENTRY_SIZE,
    GROUP_HEADS,
    KEY_SIZE,
    Compressor,
    Matrix,
    Mixing,
    Weights,
    check_type,
    checked_ratio,
    first_of,
    takes_fp8,
)

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
Reduce = Callable[[Tensor], Tensor]

_OPERATION = "v4.Layer"
_INDEX_TYPES = (torch.int32, torch.int64)
# Up to here a product quantizes x for itself. Beyond, the kernel before it saves it a launch.
_THIN_TOKENS = 16
_CACHE_COUNTS = {0: 1, 128: 3, 4: 5}  # by ratio


class Layer:
    """A layer over borrowed weights. It keeps nothing from one call to the next.

    `experts(x, weights, ids)` gives the sum of the routed experts and the shared one, as a
    `bs.Experts` does. Under tensor parallelism, the two reducers sum the ranks' parts. All three
    are attributes, and may be replaced.
    """

    __module__ = "blockscale.v4"

    def __init__(
        self,
        weights: Weights,
        experts: Experts,
        *,
        index_top_k: int,
        route_scale: float,
        experts_per_token: int = 6,
        window: int = 128,
        sinkhorn_iterations: int = 20,
        hc_eps: float = 1e-6,
        norm_eps: float = 1e-6,
        reduce_attention: Reduce | None = None,
        reduce_experts: Reduce | None = None,
        constant_weights: bool = False,
    ) -> None:
        self.ratio = checked_ratio(weights)
        check_count(_OPERATION, "index_top_k", index_top_k, 1, 4096)
        check_count(_OPERATION, "experts_per_token", experts_per_token, 1, weights.gate.shape[0])
        check_count(_OPERATION, "window", window, 1)
        check_count(_OPERATION, "sinkhorn_iterations", sinkhorn_iterations, 1, 1000)
        check_choice(_OPERATION, "constant_weights", constant_weights, (False, True))
        numbers = {"route_scale": route_scale, "hc_eps": hc_eps, "norm_eps": norm_eps}
        for name, number in numbers.items():
            check_number(_OPERATION, name, number)
        reducers = {"reduce_attention": reduce_attention, "reduce_experts": reduce_experts}
        for name, function in {"experts": experts, **reducers}.items():
            if not callable(function) and (function is not None or name == "experts"):
                raise bad(_OPERATION, name, "be callable", function)
        self.weights, self.experts = weights, experts
        self.reduce_attention, self.reduce_experts = reduce_attention, reduce_experts
        self._index_top_k, self._window = index_top_k, window
        self._experts_per_token, self._route_scale = experts_per_token, route_scale
        self._norm_eps, self._is_constant = norm_eps, constant_weights
        self._mixing: dict[str, Any] = {"iterations": sinkhorn_iterations, "eps": hc_eps}
        self._mixing |= {"norm_eps": norm_eps, "constant_weights": constant_weights}
        self._groups = weights.wo_a.shape[0]
        self._heads = self._groups * GROUP_HEADS

    def __call__(
        self,
        hidden: Tensor | Pending,
        tokens: Tokens,
        caches: Caches,
        expert_ids: Tensor | None = None,
    ) -> Pending:
        """All stages in their order. `hidden` is the streams, or what the layer before returned.

        The streams are updated in place. A hash layer needs `expert_ids`: its table's rows for the
        tokens' ids.
        """
        streams = _streams_of(hidden)
        self._check_batch(len(streams), tokens, caches)
        self._check_expert_ids(len(streams), expert_ids)
        # A prompt's queries are as large as the experts' workspace, so they end with that call.
        mixed = self.mix_for_experts(self._attention(hidden, tokens, caches))
        y = self._feed_forward(mixed.x, expert_ids)
        return mixed.pending(y if self.reduce_experts is None else self.reduce_experts(y))

    def _attention(self, hidden: Tensor | Pending, tokens: Tokens, caches: Caches) -> Pending:
        mixed = self.mix_for_attention(hidden)
        queries = self.project(mixed.x, tokens, caches, fp8=mixed.fp8)
        y = self.output(self.attend(queries, tokens, caches))
        return mixed.pending(y if self.reduce_attention is None else self.reduce_attention(y))

    def mix_for_attention(self, hidden: Tensor | Pending) -> Mixed:
        """The first hyper-connection, with the step that the layer before left pending."""
        wants_fp8 = len(_streams_of(hidden)) > _THIN_TOKENS and takes_fp8(self.weights.wq_a_wkv)
        return self._mix(hidden, self.weights.hc_attn, wants_fp8)

    def mix_for_experts(self, hidden: Tensor | Pending) -> Mixed:
        """The second hyper-connection."""
        return self._mix(hidden, self.weights.hc_ffn, wants_fp8=False)

    def _mix(self, hidden: Tensor | Pending, w: Mixing, wants_fp8: bool) -> Mixed:
        streams = _streams_of(hidden)
        options = {"norm_weight": w.norm, "return_fp8": wants_fp8, **self._mixing}
        if isinstance(hidden, Pending):
            return Mixed(*bs.hyper.post_pre(*hidden, w.fn, w.scale, w.base, out=streams, **options))
        return Mixed(streams, *bs.hyper.pre(streams, w.fn, w.scale, w.base, **options))

    def project(
        self, x: Tensor, tokens: Tokens, caches: Caches, *, fp8: "bs.QTensor | None" = None
    ) -> Queries:
        """Appends the tokens to the caches, and gives their queries. It reads no `max_len`."""
        w = self.weights
        _check_rows("x", x, 2)
        self._check_batch(len(x), tokens, caches)
        joined, *others = self._products(x, fp8)
        rank = w.wq_b.shape[1]
        compressor = indexer = None
        if w.compressor is not None:
            compressor = _compressing(w.compressor, others[0], caches.state, caches.compressed)
        if w.indexer is not None:
            indexer = _compressing(w.indexer.compressor, others[1], caches.key_state, caches.keys)
        append = functools.partial(
            bs.attention.append,
            tokens.positions,
            tokens.rope,
            requests=tokens.requests,
            window_slots=caches.window.slots,
            compressor=compressor,
            indexer=indexer,
            norm_eps=self._norm_eps,
        )
        # Only here does an entry pool tokens from before its page, so their state must come first.
        if tokens.shares_new_prefix and self.ratio == 4:
            append()
        # This reads little, so the next product can load its weights meanwhile.
        append(window=bs.attention.Window(joined[:, rank:], w.kv_norm, caches.window.cache))
        q, *index_q = bs.multi_linear(
            joined[:, :rank],
            [w.wq_b] if w.indexer is None else [w.wq_b, w.indexer.wq_b],
            norm_weight=w.q_norm,
            norm_eps=self._norm_eps,
            constant_weights=self._is_constant,
        )
        q = q.view(len(x), self._heads, ENTRY_SIZE)
        if w.indexer is None:
            return Queries(q)
        return Queries(q, index_q[0].view(*others[2].shape, KEY_SIZE), others[2])

    def _products(self, x: Tensor, fp8: "bs.QTensor | None") -> list[Tensor]:
        """Of wq_a and wkv; then of the compressor, the indexer's, and its weights_proj."""
        w = self.weights
        matrices: list[Matrix] = [w.wq_a_wkv]
        if w.compressor is not None:
            matrices.append(w.compressor.wkv_wgate)
        if w.indexer is not None:
            matrices += [w.indexer.compressor.wkv_wgate, w.indexer.weights_proj]
        dtypes = [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16][: len(matrices)]
        constant = self._is_constant
        return bs.multi_linear(x, matrices, out_dtype=dtypes, constant_weights=constant, fp8=fp8)

    def attend(
        self,
        queries: Queries,
        tokens: Tokens,
        caches: Caches,
        *,
        out: "Tensor | bs.QTensor | None" = None,
    ) -> "Tensor | bs.QTensor":
        """Selection and attention, up to the inverse RoPE. `out` is as `new_heads` makes it."""
        check_type("queries", queries, Queries)
        _check_rows("queries.q", queries.q, 3)
        self._check_batch(len(queries.q), tokens, caches)
        out = self.new_heads(len(queries.q)) if out is None else out
        if not isinstance(out, Tensor | bs.QTensor) or out.shape[:1] != queries.q.shape[:1]:
            raise bad(_OPERATION, "out", f"have {len(queries.q)} rows like the queries", out)
        count = len(tokens.positions)
        batch: dict[str, Any] = {"rope": tokens.rope, "window_slots": caches.window.slots[:count]}
        batch["requests"] = None if tokens.requests is None else tokens.requests[:count]
        bs.attention.sparse(
            queries.q[:count],
            caches.window.cache,
            page_table=caches.window.table,
            window=self._window,
            **self._compressed_entries(queries, tokens, caches, batch),
            **batch,
            positions=tokens.positions,
            sink=self.weights.attn_sink[: self._heads],
            prepare_q=True,
            norm_eps=self._norm_eps,
            unrotate=True,
            out=out if count == len(out) else out[:count],
        )
        return out

    def _compressed_entries(
        self, queries: Queries, tokens: Tokens, caches: Caches, batch: dict[str, Any]
    ) -> dict[str, Any]:
        if caches.compressed is None:
            return {}
        cache, table, _ = caches.compressed
        if caches.keys is None:
            return {"extra_cache": cache, "extra_page_table": table, "extra_ratio": self.ratio}
        if queries.index_q is None or queries.index_weights is None:
            raise ValueError(f"{_OPERATION}: queries must have the indexer's at ratio {self.ratio}")
        count = len(tokens.positions)
        slots, lengths = bs.indexer.select_slots(
            queries.index_q[:count],
            caches.keys.cache,
            queries.index_weights[:count],
            tokens.positions,
            caches.keys.table,
            tokens.max_len // self.ratio,
            self._index_top_k,
            **batch,
            ratio=self.ratio,
            slot_table=table,
            page_size=cache.shape[1],
        )
        return {"extra_cache": cache, "extra_slots": slots, "extra_lengths": lengths}

    def new_heads(self, tokens: int) -> "Tensor | bs.QTensor":
        """Room for the attention's result, in the form that `output` takes fastest."""
        check_count(_OPERATION, "tokens", tokens, 0)
        new = self.weights.attn_sink.new_empty
        is_thin = self._groups == 1 and tokens <= _THIN_TOKENS
        if is_thin or not takes_fp8(self.weights.wo_a):
            return new((tokens, self._heads, ENTRY_SIZE), dtype=torch.bfloat16)
        columns = GROUP_HEADS * ENTRY_SIZE
        codes = new((tokens, self._groups, columns), dtype=torch.float8_e4m3fn)
        return bs.QTensor("fp8", codes, new((tokens, self._groups, columns // 128)), None, (1, 128))

    def output(self, heads: "Tensor | bs.QTensor") -> Tensor:
        """wo_a and wo_b. The result is this rank's part."""
        w, constant = self.weights, self._is_constant
        if isinstance(heads, Tensor):
            shape = (*heads.shape[:1], self._heads, ENTRY_SIZE)
            check_fits(_OPERATION, "heads", heads, shape, w.attn_sink.device, (torch.bfloat16,))
            heads = heads.reshape(len(heads), self._groups, GROUP_HEADS * ENTRY_SIZE)
        if self._groups == 1:  # only a plain product has a thin form
            low = bs.linear(heads, first_of(w.wo_a), constant_weights=constant)
        else:
            low = bs.batched_linear(heads, w.wo_a)
        return bs.linear(low.flatten(1), w.wo_b, constant_weights=constant)

    def route(self, x: Tensor, expert_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weights and ids that `experts` takes."""
        w = self.weights
        _check_rows("x", x, 2)
        self._check_expert_ids(len(x), expert_ids)
        logits = bs.linear(x, w.gate, out_dtype=torch.float32, constant_weights=self._is_constant)
        count, scale = self._experts_per_token, self._route_scale
        return bs.route(
            logits, count, "sqrtsoftplus", bias=w.gate_bias, scale=scale, ids=expert_ids
        )

    def _feed_forward(self, x: Tensor, expert_ids: Tensor | None) -> Tensor:
        """`route` and then `experts`, in fewer launches if that is a plain `bs.Experts`."""
        if type(self.experts) is not bs.Experts:
            return self.experts(x, *self.route(x, expert_ids))
        w, count = self.weights, self._experts_per_token
        router = bs.Router(w.gate, count, "sqrtsoftplus", bias=w.gate_bias, scale=self._route_scale)
        return self.experts.routed(x, router, ids=expert_ids, constant_weights=self._is_constant)

    def _check_expert_ids(self, rows: int, ids: Tensor | None) -> None:
        if ids is not None:
            shape, device = (rows, self._experts_per_token), self.weights.attn_sink.device
            check_fits(_OPERATION, "expert_ids", ids, shape, device, _INDEX_TYPES)
        elif self.weights.gate_bias is None:
            rule = "be given, since a layer without gate_bias routes by its hash table"
            raise bad(_OPERATION, "expert_ids", rule, ids)

    def _check_batch(self, rows: int, tokens: Tokens, caches: Caches) -> None:
        """Only what the operations cannot know. They check the rest."""
        check_type("tokens", tokens, Tokens)
        check_type("caches", caches, Caches)
        positions = tokens.positions
        check_tensor(_OPERATION, "tokens.positions", positions, _INDEX_TYPES)
        if positions.dim() != 1 or len(positions) > rows:
            rule = f"have shape [{rows}] like the input, or fewer rows"
            raise bad(_OPERATION, "tokens.positions", rule, positions)
        check_count(_OPERATION, "tokens.max_len", tokens.max_len, 0)
        shares = tokens.shares_new_prefix
        check_choice(_OPERATION, "tokens.shares_new_prefix", shares, (False, True))
        for place, (name, paged) in enumerate(zip(Caches._fields, caches, strict=True)):
            is_needed = place < _CACHE_COUNTS[self.ratio]
            if not isinstance(paged, Paged if is_needed else type(None)):
                rule = f"be {'a bs.v4.Paged' if is_needed else 'None'} at ratio {self.ratio}"
                raise bad(_OPERATION, f"caches.{name}", rule, type(paged).__name__)

    def __repr__(self) -> str:
        return f"Layer(ratio={self.ratio}, heads={self._heads})"


def check_number(operation: str, name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise bad(operation, name, "be finite and not negative", value)


def _check_rows(name: str, value: Tensor, dimensions: int) -> None:
    check_tensor(_OPERATION, name, value, (torch.bfloat16,))
    if value.dim() != dimensions:
        raise bad(_OPERATION, name, f"have {dimensions} dimensions, tokens first", value)


def _streams_of(hidden: Tensor | Pending) -> Tensor:
    streams = hidden.streams if isinstance(hidden, Pending) else hidden
    _check_rows("the streams", streams, 3)
    return streams


def _compressing(
    w: Compressor, product: Tensor, state: Paged | None, target: Paged | None
) -> "bs.attention.Compressor":
    assert state is not None
    assert target is not None
    return bs.attention.Compressor(product, w.ape, w.norm, *state, target.cache, target.slots)
