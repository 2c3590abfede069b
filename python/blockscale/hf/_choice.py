"""Which layers of a model are quantized, how, and why the others are not."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

import blockscale as bs
from blockscale.checkpoint._compressed import check_format
from blockscale.checkpoint._engines import as_joined, fits_blocks, joined_sets, must_be_floats
from blockscale.checkpoint._experts import MOST_EXPERTS
from blockscale.checkpoint._recipes import Recipe
from blockscale.hf._originals import (
    activation_of,
    expert_sizes,
    has_gate,
    is_experts,
    is_linear,
    projection_names,
)
from blockscale.hf._read_directly import layers_read_directly

NOT_EXPERTS = "outside the experts"
FOR_ENGINES = "engines need it so"
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_ROUTER_CLASS = re.compile(r"Router|(Gate|Gating)$")


@dataclasses.dataclass(frozen=True)
class Request:
    operation: str
    format: str
    expert_format: str
    ignore: Sequence[str] = ()
    experts_only: bool = False
    search: bool = False
    for_engines: bool = dataclasses.field(kw_only=True)
    all_experts: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_format(self.operation, "format", self.format)
        check_format(self.operation, "expert_format", self.expert_format)
        for name in ("experts_only", "search", "for_engines", "all_experts"):
            bs.checks.check_choice(self.operation, name, getattr(self, name), (False, True))
        if not isinstance(self.ignore, list | tuple) or not all(
            isinstance(p, str) for p in self.ignore
        ):
            raise bs.checks.bad(self.operation, "ignore", "be a list of patterns", self.ignore)
        for pattern in self.ignore:
            try:
                _compile(pattern)
            except re.error as error:
                raise ValueError(
                    f"{self.operation}: the pattern {pattern!r} is bad: {error}"
                ) from None

    def recipe(self, format: str, needs_rows: bool) -> Recipe:
        is_fp4 = bs.FORMATS[format].bits == 4
        is_by_rows = self.for_engines and needs_rows and not is_fp4
        return Recipe(format, is_by_rows, self.search and is_fp4)

    def matches(self, name: str) -> set[str]:
        return {pattern for pattern in self.ignore if _compile(pattern).match(name)}


def _compile(pattern: str) -> re.Pattern[str]:
    """A shell pattern stands for any run of whole words in a dotted name."""
    if pattern.startswith("re:"):
        return re.compile(pattern.removeprefix("re:"))
    forms = (f"{start}{pattern}{end}" for start in ("", "*.") for end in ("", ".*"))
    return re.compile("|".join(map(fnmatch.translate, forms)))


@dataclasses.dataclass
class Choice:
    recipes: dict[str, Recipe] = dataclasses.field(default_factory=dict)
    left: dict[str, str] = dataclasses.field(default_factory=dict)  # and why
    # For a linear layer, all that share its NVFP4 global scale.
    joined: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def searched(self) -> list[str]:
        return [name for name, recipe in self.recipes.items() if recipe.search]


def choose_layers(
    model: PreTrainedModel,
    request: Request,
    stored_names: Mapping[str, Sequence[str]] | None = None,
    other_names: Iterable[str] = (),
) -> Choice:
    """`stored_names` has a checkpoint's names for each layer that can be read from it by itself.

    `other_names` are further ones that a pattern may mean.
    """
    modules = dict(model.named_modules())
    layers = {name: m for name, m in modules.items() if is_linear(m) or is_experts(m)}
    choice = Choice(left=dict(_unfit_layers(model, modules, layers)))
    unused = set(request.ignore).difference(*map(request.matches, (*modules, *other_names)))
    projections = projection_names(model)
    for name, module in layers.items():
        names = [name, *(stored_names or {}).get(name, ())]
        if is_experts(module) and request.ignore:
            own = projections if has_gate(module) else projections[1:]
            names += [f"{name}.{e}.{p}" for e in range(expert_sizes(module)[0]) for p in own]
        if matched := set().union(*map(request.matches, names)):
            unused -= matched
            choice.left[name] = "ignored"
        elif stored_names is not None and name not in stored_names:
            choice.left.setdefault(name, "stored in a layout of its own")
    if unused:
        raise ValueError(f"{request.operation}: the pattern {min(unused)!r} matches no layer")

    experts = {n: m for n, m in layers.items() if is_experts(m) and n not in choice.left}
    _choose_experts(choice, request, experts)
    is_gpt_oss = model.config.model_type == "gpt_oss" and request.expert_format == "mxfp4"
    # vLLM reorders the rows of Llama 4's q and k, which blocks of rows do not allow.
    is_llama4 = model.config.model_type.startswith("llama4")
    linears = {name: module for name, module in layers.items() if not is_experts(module)}
    _choose_linears(
        choice,
        request,
        linears,
        needs_floats=is_gpt_oss and bool(choice.recipes),
        needs_rows=is_llama4,
    )
    if not choice.recipes:
        counts = collections.Counter(choice.left.values())
        reasons = "".join(f"; {count} left: {reason}" for reason, count in counts.items())
        kinds = "expert" if request.experts_only else "expert or torch.nn.Linear"
        raise ValueError(f"{type(model).__name__} has no {kinds} layers to quantize{reasons}")
    if request.search and not choice.searched():
        raise ValueError(
            f"{request.operation}: the search and calibration serve FP4, but all layers become fp8"
        )
    return choice


def _unfit_layers(
    model: PreTrainedModel, modules: Mapping[str, nn.Module], layers: Mapping[str, nn.Module]
) -> Iterable[tuple[str, str]]:
    """Whatever the format."""
    tied = model.all_tied_weights_keys
    shared = {key.rpartition(".")[0] for key in (*tied.keys(), *tied.values())}
    precise = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    is_text_only = model.config.get_text_config() is model.config
    text = {id(module) for module in (model if is_text_only else model.get_decoder()).modules()}
    head: nn.Module | None = model.get_output_embeddings()
    read_directly = layers_read_directly(model)
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightConverter)]
    converted = [pattern for rule in rules for pattern in rule.target_patterns]
    for name, module in layers.items():
        if module is head or name in shared:
            yield name, "the head, or tied to another layer"
        elif id(module) not in text:
            yield name, "outside the language model"
        elif any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in precise):
            yield name, "the model keeps it in float32"
        elif is_experts(module):
            continue
        elif _is_router(name, modules):
            yield name, "a router"
        elif name in read_directly:
            yield name, "the model's code reads its weight"
        elif any(re.search(rf"(^|\.){p.lstrip('.')}($|\.)", f"{name}.weight") for p in converted):
            yield name, "stored in a layout of its own"


def _is_router(name: str, modules: Mapping[str, Any]) -> bool:
    words = name.split(".")
    owners = [modules[".".join(words[:count])] for count in range(len(words))]
    experts = (len(sibling.down_proj) for sibling in owners[-1].children() if is_experts(sibling))
    return (
        not _ROUTERS.isdisjoint(words)
        or any(_ROUTER_CLASS.search(type(owner).__name__) for owner in owners)
        or (modules[name].out_features in experts and not name.endswith("proj"))
    )


def _choose_experts(choice: Choice, request: Request, layers: Mapping[str, nn.Module]) -> None:
    multiple = bs.FORMATS[request.expert_format].k_multiple
    # from_pretrained loads release 0.1.0's fp8 checkpoints, in which experts without a gate are
    # floats. It has to load what the same request gives now.
    is_cautious = request.format == "fp8" and not (request.all_experts or request.experts_only)
    limited = {name for name, module in layers.items() if is_cautious and not has_gate(module)}
    sizes = {}
    for name, module in layers.items():
        count, hidden, width = expert_sizes(module)
        if hidden % multiple != 0 or width % multiple != 0:
            choice.left[name] = f"K is no multiple of {multiple}"
            continue
        if name in limited and request.expert_format == "nvfp4":
            choice.left[name] = "from_pretrained would misread it (see --all-experts)"
            continue
        try:
            activation_of(name, module)
            bs.checks.check_count(name, "the number of experts", count, 1, MOST_EXPERTS)
        except ValueError as error:
            raise ValueError(f"{error}; ignore 'experts' to quantize the rest") from None
        sizes[name] = [[(width, hidden)] * 2, [(hidden, width)]]
    is_by_rows = not all(fits_blocks(shapes) for each in sizes.values() for shapes in each)
    recipe = request.recipe(request.expert_format, is_by_rows)
    if limited and recipe.format == "fp8":
        recipe = recipe._replace(is_by_rows=True)
    choice.recipes |= dict.fromkeys(sizes, recipe)


def _choose_linears(
    choice: Choice,
    request: Request,
    layers: Mapping[str, Any],
    *,
    needs_floats: bool,
    needs_rows: bool,
) -> None:
    multiple = bs.FORMATS[request.format].k_multiple
    for name, module in layers.items():
        if request.for_engines and (needs_floats or must_be_floats(name, "fp8", (128, 128))):
            choice.left.setdefault(name, FOR_ENGINES)
        elif not request.experts_only and module.in_features % multiple != 0:
            choice.left.setdefault(name, f"K is no multiple of {multiple}")
    sets = []
    for names in joined_sets(layers):
        if any(name in choice.left for name in names):
            reason = "engines join it with a layer that is left"
            choice.left |= {name: reason for name in names if name not in choice.left}
        elif request.experts_only:
            choice.left |= dict.fromkeys(names, NOT_EXPERTS)
        else:
            sets.append(names)
    # One recipe serves all, since transformers can dequantize no mix of dense ones.
    shapes = ([layers[name].weight.shape for name in as_joined(names)] for names in sets)
    is_by_rows = not all(map(fits_blocks, shapes))
    recipe = request.recipe(request.format, is_by_rows or needs_rows)
    for names in sets:
        for name in names:
            if request.for_engines and must_be_floats(name, recipe.format, recipe.block):
                choice.left[name] = FOR_ENGINES
            else:
                choice.recipes[name], choice.joined[name] = recipe, names
