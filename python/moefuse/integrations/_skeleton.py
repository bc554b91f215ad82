"""A checkpoint's transformers model on the meta device, from its config alone."""

import re
from typing import Any

import torch

from moefuse.checkpoints._config import MAX_LAYERS, AnyConfig, Config
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._settings import Json, Settings

_INSTALL = "from_pretrained needs `pip install 'transformers>=5.17'`"
# Among these, the implementations may name code on the hub.
_DROPPED_SETTINGS = re.compile(r"_.*|.*_implementation|auto_map|quantization_config")
# transformers' tables of models, in the order of preference.
_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "PRETRAINING", "TOKEN_CLASSIFICATION")


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(_INSTALL) from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise ImportError(f"transformers is {transformers.__version__}; {_INSTALL}")
    return transformers


def class_name(model_type: str | None, heads: tuple[str, ...] = _HEADS) -> str | None:
    from transformers.models.auto import modeling_auto

    tables = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads)
    return next((table[model_type] for table in tables if model_type in table), None)


def describe_value(config: AnyConfig, value: object) -> str:
    """The file and the settings that have `value`, for the start of a message."""
    found = {
        each.prefix + key: None
        for each in (config.text, config.top)
        for key, own in each.values.items()
        if own == value and type(own) is type(value)
    }
    return f"{config.top.file}: {' or '.join(found) or 'a default'} is {value!r}"


def _cleaned(values: Json) -> Json:
    values = values | dict.fromkeys(
        values.keys() & {"output_router_logits"}, False
    )  # For training.
    return {
        key: _cleaned(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in values.items()
        if not _DROPPED_SETTINGS.fullmatch(key)
    }


def _choose(config: AnyConfig, transformers: Any) -> tuple[str, Settings]:
    """The model type to build and its settings: a release's text model, if it can stand alone."""
    top, text = config.top, config.text
    text_type = text.get("model_type", str)
    if isinstance(config, Config):
        text_type = config.family.model_type or config.model_type
    for model_type, settings, heads in (
        (text_type, text, _HEADS[:1]),
        (top.get("model_type", str), top, _HEADS),
    ):
        if class_name(model_type, heads):
            return model_type, settings
    raise NotImplementedError(
        f"{top.describe('model_type')}, for which transformers {transformers.__version__} has no "
        "model; remote code is never run"
    )


def _is_tied(top: Settings, classes: Any) -> bool | None:
    """The head belongs to a multimodal release, whatever its text model's config says."""
    model_type = top.get("model_type", str)
    kind = classes[model_type] if "text_config" in top.values and model_type in classes else None
    default = getattr(kind, "tie_word_embeddings", None) or None
    return top.get("tie_word_embeddings", bool, default=default)


def _require_rotary_dim(model: Any, text: Settings, size: int) -> None:
    found = {2 * len(each) for name, each in model.named_buffers() if name.endswith(".inv_freq")}
    if found != {size}:
        raise NotImplementedError(
            f"{text.describe('rotary_dim')}, but with the other settings transformers' "
            f"{model.config.model_type} rotates {max(found, default=0)} elements of each head"
        )


def build_skeleton(
    config: AnyConfig, files: Files, dtype: torch.dtype, attention: str | None
) -> tuple[Any, str | None]:
    """The model, and the type of the release if the model is only its text model."""
    transformers = _import_transformers()
    from huggingface_hub.errors import StrictDataclassError

    top, text = config.top, config.text
    model_type, settings = _choose(config, transformers)
    if "num_hidden_layers" in text.values and not isinstance(config, Config):
        text.size("num_hidden_layers", most=MAX_LAYERS)
    values = _cleaned(settings.values)
    values.pop("model_type", None)
    if (tied := _is_tied(top, transformers.CONFIG_MAPPING)) is not None:
        values["tie_word_embeddings"] = tied
    rotary_dim = settings.get("rotary_dim", int)
    try:
        made = transformers.AutoConfig.for_model(model_type, **values)
    except (StrictDataclassError, AttributeError, TypeError) as error:
        raise ValueError(f"{top.file}: {' '.join(str(error).split())}") from error
    if "rope_parameters" in values and rotary_dim == getattr(type(made), "rotary_dim", None):
        rotary_dim = None  # A default that transformers wrote, beside the settings that it obeyed.
    if rotary_dim and getattr(made, "rope_parameters", None):  # transformers 5.17 ignores it.
        head = getattr(made, "head_dim", None) or made.hidden_size // made.num_attention_heads
        made.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / head)
    made.name_or_path = files.source
    kind = getattr(transformers, str(class_name(model_type)))
    try:
        with torch.device("meta"):
            model = kind._from_config(made, dtype=dtype, attn_implementation=attention)
    except KeyError as error:  # From its tables of activations, rotary embeddings and layers.
        raise NotImplementedError(
            f"{describe_value(config, error.args[0])}, which transformers' {kind.__name__} lacks"
        ) from error
    if rotary_dim is not None:
        _require_rotary_dim(model, text, rotary_dim)
    if generation := files.json("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model, None if settings is top else top.get("model_type", str, default="")
