"""The experts' activation, from a config alone. What that leaves open is refused."""

import re
from typing import Any

import blockscale as bs
from blockscale.checkpoint._config import Config

_NAME = re.compile(r"((hidden|mlp|ffn|moe|experts?)_)*act(ivation)?(_fn|_func|_function|_type)?")
_CHANGES_IT = re.compile(
    r"swiglu|situ_|(^|_)glu_|(mlp|ffn|moe|expert|act)\w*(clamp|clip|cap$|limit)"
)
# These clamp after the SiLU, and have an entry for each layer.
_LATE_LIMITS = ("expert_swiglu_limit_list", "swiglu_limits")

# By the start of model_type.
_ADDS_ONE_TO_UP = ("gpt_oss", "minimax_m3", "openai_privacy_filter")
_LIMIT_OF_TEN = ("deepseek_v4", "glm5_next", "hy_v4")
_NOT_PLAIN = ("ergo", "inkling2", "muse_spark")
_DEFAULT_NAMES = {
    "diffusion_gemma": "gelu_pytorch_tanh",
    "gemma4": "gelu_pytorch_tanh",
    "nemotron_h": "relu2",
}

_SILU = ("silu", "swish", "swiglu", "swigluoai")
_GELU_BY_TANH = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast")
_GELU = ("gelu", "gelu_python")


def read_activation(
    config: Config, layer: str, *, has_gpt_oss_names: bool, has_v4_names: bool
) -> "bs.Activation":
    settings = {key: value for key, value in config.text.items() if value is not None}
    names = {key: value for key, value in settings.items() if _NAME.fullmatch(key)}
    if config.is_family(*_NOT_PLAIN):
        raise config.error(f"the experts of {settings['model_type']} are no plain layers")
    kind = _read_kind(config, names)
    for key, value in settings.items():
        if key in _LATE_LIMITS:
            _check_no_late_limit(config, key, value, layer)
        elif (
            value
            and _CHANGES_IT.search(key)
            and not re.search(r"share|^swiglu_(limit|alpha)$", key)
        ):
            raise config.error(f"{key} = {value!r} changes the activation in an unknown way")

    limit, alpha, up_offset = None, 1.0, 0.0
    if has_gpt_oss_names or config.is_family(*_ADDS_ONE_TO_UP) or "swigluoai" in names.values():
        limit, alpha, up_offset = 7.0, 1.702, 1.0
    elif settings.get("swiglu_alpha", 1) != 1:
        raise config.error(
            f"swiglu_alpha is {settings['swiglu_alpha']!r}, but nothing says whether "
            f"model_type {settings.get('model_type')!r} adds 1 to up, as others with it do"
        )
    elif has_v4_names or config.is_family(*_LIMIT_OF_TEN):
        limit = 10.0
    stated = config.text.get("swiglu_limit", limit)
    # DeepSeek's code takes a limit of 0 for none.
    is_off = stated in (None, 0, {"__float__": "Infinity"})
    try:
        rule = bs.SwiGLU(None if is_off else stated, settings.get("swiglu_alpha", alpha), up_offset)
    except ValueError as error:
        raise config.error(f"swiglu_limit and swiglu_alpha: {error}") from None
    if isinstance(kind, bs.SwiGLU):
        return rule
    if rule != bs.SwiGLU():
        raise config.error(f"it names the activation {kind}, but its other settings mean {rule}")
    return kind


def _read_kind(config: Config, names: dict[str, Any]) -> "bs.Activation":
    """Without SwiGLU's numbers."""
    defaults = (name for family, name in _DEFAULT_NAMES.items() if config.is_family(family))
    default = next(defaults, "silu")
    stated = dict(names)
    # What stands only outside a text_config may be another part's.
    text = config.settings.get("text_config")
    if not names or (isinstance(text, dict) and names.keys().isdisjoint(text)):
        stated["the language model's default"] = default
    kinds = {_kind_named(config, key, name) for key, name in stated.items()}
    if len(kinds) > 1:
        listed = " and ".join(f"{key} is {name!r}" for key, name in stated.items())
        raise config.error(f"{listed}, so the experts' activation is unclear")
    return kinds.pop()


def _kind_named(config: Config, key: str, name: Any) -> "bs.Activation":
    if name in _SILU:
        return bs.SwiGLU()
    if name in (*_GELU_BY_TANH, *_GELU):
        return bs.GeGLU("none" if name in _GELU else "tanh")
    if name == "relu2":
        return bs.ReLU2()
    raise config.error(f"{key} must be silu, gelu, gelu_pytorch_tanh or relu2, got {name!r}")


def _check_no_late_limit(config: Config, key: str, limits: Any, layer: str) -> None:
    number = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", layer)
    if isinstance(limits, list) and number and "mtp" not in layer:
        limits = limits[int(number[1]) :][:1]
    if any(limits) if isinstance(limits, list) else limits:
        raise config.error(
            f"{key} limits {layer} after the SiLU, and only a limit before it is supported"
        )
