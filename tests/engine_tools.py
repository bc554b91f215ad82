"""What the tests of the plugins for vLLM and SGLang share."""

import torch

from checkpoint_tools import Draft
from moefuse.checkpoints._checkpoint import Checkpoint

LIMIT = 0.015
# Each dialect's name for its list of unquantised layers.
SKIP_LISTS = {
    "fp8": "ignored_layers",
    "gptq": "modules_to_not_convert",
    "quark": "exclude",
    "compressed-tensors": "ignore",
    "modelopt": "ignore",
}


def with_plain_linears(folder):
    """The checkpoint with only its routed experts quantised.

    Linear layers stay with the engine, whose release has no CPU kernels for quantised ones.
    """
    draft, checkpoint = Draft.read(folder), Checkpoint(folder)
    others = (name for name in draft.tensors if ".experts." not in name)
    scales = (name for name in others if "weight_scale" in name or name.endswith(".qweight"))
    linears = sorted({name.rpartition(".")[0] for name in scales})
    for linear in linears:
        names = [name for name in draft.tensors if name.startswith(f"{linear}.")]
        parts = {name.rpartition(".")[2]: draft.tensors.pop(name) for name in names}
        codes = parts.get("weight_packed", parts.get("weight"))
        codes = parts["qweight"].T if codes is None else codes  # GPTQ's.
        columns = codes.shape[1] * {torch.uint8: 2, torch.int32: 8}.get(codes.dtype, 1)
        matrix = checkpoint.matrix(linear, len(codes), columns, "bias" in parts)
        draft.tensors[f"{linear}.weight"] = matrix.dequantize(torch.bfloat16, codes.device)
        if "bias" in parts:
            draft.tensors[f"{linear}.bias"] = parts["bias"]
    if linears and (settings := draft.config.get("quantization_config")):
        settings.setdefault(SKIP_LISTS[settings["quant_method"]], []).extend(linears)
    for side_file in draft.side_files.values():
        side_file["quantization"]["exclude_modules"] += linears
    return draft
