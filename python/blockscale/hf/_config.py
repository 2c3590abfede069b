"""A checkpoint's config files, as transformers reads them, and the empty model that they give."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from blockscale.checkpoint._files import CONFIG
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._writer import write_json

_GENERATION = "generation_config.json"


def unquantized_settings(tensors: Tensors) -> dict[str, Any]:
    """The config, without what it says of quantization."""
    if not tensors.config.settings:
        raise tensors.config.error("the file is missing or empty, and a model needs it")
    tensors.config.check_no_transforms()
    settings = copy.deepcopy(tensors.config.settings)
    for part in (settings, settings.get("text_config")):
        for key in ("quantization_config", "compression_config", "expert_dtype"):
            if isinstance(part, dict):
                part.pop(key, None)
    return settings


def read_config(tensors: Tensors, options: dict[str, Any]) -> PreTrainedConfig:
    """Takes the options that override the config's settings out of `options`."""
    settings = unquantized_settings(tensors)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise tensors.config.error(
            f"transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "checkpoint's own code is never run"
        )
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder) / CONFIG, settings)
        try:
            config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False
            )
            if keys := [key for key in options if "dtype" not in key and hasattr(config, key)]:
                stated = config.get_config_dict(folder)[0]
                config = config.from_dict(stated | {key: options.pop(key) for key in keys})
        except Exception as error:  # configs raise errors of many types
            cause = _explain(error, tensors.config.text)
            raise tensors.config.error(f"transformers refuses it: {cause}") from error
    config.name_or_path = tensors.files.source
    return config


def read_generation_config(tensors: Tensors) -> GenerationConfig | None:
    settings = tensors.files.json(_GENERATION)
    try:
        return GenerationConfig.from_dict(settings) if settings else None
    except Exception as error:
        path = tensors.files.folder / _GENERATION
        raise ValueError(f"{path}: transformers refuses it: {error}") from error


def empty_model(tensors: Tensors, config: PreTrainedConfig) -> PreTrainedModel:
    """On the meta device."""
    model_class: Any = getattr(transformers, str((config.architectures or ["none"])[0]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            cause = f"transformers has no class for the architecture {config.architectures}"
            raise tensors.config.error(cause)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    try:
        with torch.device("meta"):
            model: PreTrainedModel = model_class(copy.deepcopy(config))
    except Exception as error:
        cause = _explain(error, tensors.config.text)
        raise tensors.config.error(f"transformers builds no model from it: {cause}") from error
    return model


def _explain(error: Exception, settings: dict[str, Any]) -> str:
    """A failed look-up or division does not say which setting it came from."""
    suspects = []
    for key, value in settings.items():
        is_size = key.endswith(("heads", "size", "dim", "experts", "groups", "group"))
        is_divisor = "by zero" in str(error) and is_size and type(value) is int and value == 0
        is_name = isinstance(error, KeyError) and isinstance(value, str) and value in error.args
        if is_divisor or is_name:
            suspects.append(f"{key} is {value!r}; ")
    return f"{''.join(suspects)}{type(error).__name__}: {' '.join(str(error).split())}"
