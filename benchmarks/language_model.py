"""Quality, memory and speed of a trained model: stock transformers, then moefuse by format."""

import argparse
import concurrent.futures
import ctypes
import multiprocessing
import re
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse as mf
from moefuse._plain import ROUNDED_IN_FAST_MODE, decode

FORMATS = "bf16,fp8_tensor,fp8_channel,fp8_block,mxfp8,nvfp4,mxfp4,mxint4,int4"
PROMPT = "Explain in two sentences what a mixture-of-experts model is."
# Written after the model was trained.
TEXT = Path(__file__).parents[1] / "docs" / "benchmark.md"
SCORED = 2048
WINDOW = 512
NEW_TOKENS = 32
REPEATS = 3


def rounded_to_fp8(matrices: list[mf.QuantizedTensor]) -> mf.QuantizedTensor:
    """What a GPU makes of each expert's matrix in a large pass, as weights that no CPU rounds."""
    codes, scales = [], []
    for matrix in matrices:
        alone = replace(matrix, data=matrix.data[None], scale=matrix.scale[None], tensor_scale=None)
        values = decode(alone, 0, to_fp8=True, dtype=torch.float32)
        gain = (values.abs().max() / 448).log2().ceil().exp2()
        codes.append((values / gain).to(torch.float8_e4m3fn))
        scales.append(gain * (1 if matrix.tensor_scale is None else matrix.tensor_scale.item()))
    return mf.QuantizedTensor("fp8_tensor", torch.stack(codes), tensor_scale=torch.stack(scales))


def emulate_large_passes(block: Any) -> None:
    """Makes a block on the CPU round its weights as it would on a GPU."""
    layer = block.experts
    if layer is not block._whole or layer._info["has_shared_expert"]:
        raise NotImplementedError("only a block of routed experts alone is emulated")
    if layer.plan(WINDOW).act_format != "fp8_token":
        raise NotImplementedError(f"a pass of {WINDOW} tokens is a small one for this model")
    if block.formats[0] not in ROUNDED_IN_FAST_MODE:
        return
    experts = [layer.unpack_expert(row) for row in range(layer.local_experts)]
    if experts[0].keys() != {"w1", "w2"} or not isinstance(experts[0]["w1"], tuple):
        raise NotImplementedError("only gated experts without biases are emulated")
    gate, up, down = map(
        rounded_to_fp8, zip(*((*each["w1"], each["w2"]) for each in experts), strict=True)
    )
    options = {"router": layer.router, "activation": layer.activation, "act_format": "fp8_token"}
    block._whole = mf.MoE((gate, up), down, **options)


def predictions(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Log-probabilities and the tokens that follow, in windows that start with no context."""
    windows = [window for window in ids[:SCORED].split(WINDOW) if len(window) > 1]
    logits = torch.cat([model(window[None]).logits[0, :-1].cpu() for window in windows])
    return logits.float().log_softmax(-1), torch.cat([window[1:].cpu() for window in windows])


def clock(device: torch.device) -> float:
    """One CPU thread is timed by the time that it ran, which other processes hardly disturb."""
    one_thread = device.type == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if one_thread else time.perf_counter()


def generate(model: Any, ids: torch.Tensor, tokens: int) -> float:
    """The seconds taken."""
    start = clock(ids.device)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    result = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    result.tolist()  # Waits for the device.
    return clock(ids.device) - start


def median_seconds(model: Any, ids: torch.Tensor, tokens: int) -> float:
    return statistics.median(generate(model, ids, tokens) for _ in range(REPEATS))


def memory_bytes(device: torch.device) -> int:
    """On the CPU the resident set, mapped weights included, once freed memory has been returned."""
    if device.type != "cpu":
        return torch.cuda.memory_allocated(device)
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_quality(model: Any, text: torch.Tensor, prompt: torch.Tensor, scratch: Path) -> str:
    """The first model to be measured leaves its predictions for the others."""
    own, targets = predictions(model, text[0])
    if not (path := scratch / "stock.pt").exists():
        torch.save(own, path)
    stock = torch.load(path, mmap=True)
    perplexity = F.nll_loss(own, targets).exp()
    divergence = F.kl_div(own, stock, log_target=True, reduction="batchmean")
    agreement = (own.argmax(-1) == stock.argmax(-1)).float().mean()
    scores = f"{perplexity:.1f} | {divergence:.3f} | {agreement:.0%}"
    del own, stock
    experts = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)
    experts += sum(module.nbytes for module in model.modules() if isinstance(module, mf.Block))
    return f"{scores} | {experts / 1e9:.2f} | {memory_bytes(model.device) / 1e9:.2f}"


def measure_speed(model: Any, text: torch.Tensor, prompt: torch.Tensor, scratch: Path) -> str:
    generate(model, text[:, :WINDOW], 2)  # Warms up, and reads mapped weights.
    prefill = median_seconds(model, text[:, :WINDOW], 1)
    decode = median_seconds(model, prompt, NEW_TOKENS + 1) - median_seconds(model, prompt, 1)
    return f"{text[:, :WINDOW].numel() / prefill:.0f} | {NEW_TOKENS / decode:.1f}"


TABLES = {
    "quality": (measure_quality, ["Perplexity", "KL", "Same token", "Experts, GB", "In all, GB"]),
    "speed": (measure_speed, ["Prefill, tokens/s", "Decode, tokens/s"]),
}


@torch.inference_mode()
def measure(format: str, args: argparse.Namespace, scratch: Path) -> str:
    model: Any
    if format == "stock":
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        model.to(args.device)
    else:
        format, is_adaptive, _ = format.partition("+adaptive")
        options: Any = {"act_format": "adaptive", "allow_requantize": True} if is_adaptive else {}
        quantize = None if format == "bf16" else format
        model = mf.from_pretrained(args.model, device=args.device, quantize=quantize, **options)
        if is_adaptive and args.table == "quality" and args.device == "cpu":
            for block in [each for each in model.modules() if isinstance(each, mf.Block)]:
                emulate_large_passes(block)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    text = tokenizer(args.text.expanduser().read_text(encoding="utf-8"), return_tensors="pt")
    messages = [{"role": "user", "content": PROMPT}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    inputs = (each["input_ids"].to(args.device) for each in (text, chat))
    return TABLES[args.table][0](model, *inputs, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--formats", default=FORMATS, help="a four-bit one may end in +adaptive")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    columns = ["Experts", *TABLES[args.table][1]]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        for format in dict.fromkeys(["stock", *args.formats.split(",")]):
            # A process for each, so that its memory is its own.
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                row = pool.submit(measure, format, args, Path(scratch)).result()
            print(f"| {format} | {row} |", flush=True)


if __name__ == "__main__":
    main()
