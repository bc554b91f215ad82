"""The flags that choose layers, shared by `bench` and `tune`, and the cases that they mean."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import moefuse as mf
from moefuse._quantized import weight_format
from moefuse.bench import _flashinfer as flashinfer
from moefuse.bench._workloads import (
    BLOCK_SUITE,
    SUITE_WORKLOADS,
    USUAL_FORMATS,
    WORKLOADS,
    Case,
    Routing,
    Shared,
    Workload,
)

_SHAPE = ("hidden_size", "intermediate_size", "num_experts", "top_k")
_INPUT_DTYPES = ("bfloat16", "float16", "float32", "fp8_e4m3")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def user_path(text: str) -> Path:
    """A shell leaves `~` alone in `--flag=~/file`, and a test list meets no shell."""
    return Path(os.path.expanduser(text))


def _counts(text: str) -> list[int]:
    return [positive(count) for count in names(text)]


def add_layer_arguments(parser: argparse.ArgumentParser, usual_tokens: str) -> None:
    add = parser.add_argument_group("the layer: named, from a config, or by its shape").add_argument
    add("--suite", action="store_true", help="the standard 11 layers, or 5 blocks")
    add("--workload", type=names, metavar="NAME,...", help=", ".join(WORKLOADS))
    add("--config", type=user_path, metavar="PATH", help="a model's config.json, or its folder")
    for flag in _SHAPE:
        add(f"--{flag}", type=positive, metavar="N")
    add(
        "--activation-type",
        "--activation",
        dest="activation",
        metavar="NAME",
        help="such as Swiglu or Relu2",
    )
    add(
        "--format",
        type=names,
        metavar="FORMAT,...",
        help="of the weights; default: the workload's usual ones",
    )
    add("--act_format", metavar="FORMAT", help="of the activations; default: auto")
    add("--group_size", type=positive, metavar="N", help="of int4 weights")
    add("--tokens", "--num_tokens", type=_counts, metavar="N,...", help=f"default: {usual_tokens}")
    add("--device", help="cpu, cuda or cuda:N; default: the best one here")
    add("--backend", help="force one of those that `moefuse info` lists")

    add = parser.add_argument_group("whole blocks").add_argument
    add(
        "--block",
        action="store_true",
        help="add the router's GEMM and any shared expert; alone, the suite",
    )
    add(
        "--shared_intermediate_size",
        type=positive,
        metavar="N",
        help="replaces the workload's shared expert, with the next two",
    )
    add("--shared_bf16", action="store_true", help="default: the routed experts' format")
    add("--shared_gate", action="store_true")

    add = parser.add_argument_group("this rank's share").add_argument
    for kind, divides in (("tp", "the intermediate size"), ("ep", "the experts")):
        add(f"--{kind}_size", type=positive, default=1, metavar="N", help=f"divides {divides}")
        add(f"--{kind}_rank", type=int, default=0, metavar="N")
    add("--local_num_experts", type=positive, metavar="N")
    add("--local_expert_offset", type=int, metavar="N")

    add = parser.add_argument_group("routing and input").add_argument
    add(
        "--distribution",
        choices=["uniform", "skewed"],
        default="uniform",
        help="skewed: a tenth of the experts take half the rows",
    )
    add("--from_logits", action="store_true", help="time the router too")
    add(
        "--routing_method",
        metavar="METHOD",
        help="replaces the workload's router, with the next four",
    )
    add("--n_group", type=int, metavar="N")
    add("--topk_group", type=int, metavar="N")
    add("--routed_scaling_factor", type=float, metavar="X")
    add("--use_routing_bias", action="store_true")
    add("--use_routing_scales_on_input", action="store_true")
    add("--input_dtype", choices=_INPUT_DTYPES, default="bfloat16")
    add("--quantized_input", action="store_true", help="hand x in already in the activation format")
    add("--random_seed", type=int, default=42, metavar="N")

    add = parser.add_argument_group("FlashInfer's routines, which stand for formats").add_argument
    add(
        "--routine",
        "-R",
        choices=flashinfer.ROUTINES,
        metavar="NAME",
        help=", ".join(flashinfer.ROUTINES),
    )
    add("--fp4_mode", choices=flashinfer.FP4_MODES)
    add("--cutlass_variant", choices=flashinfer.CUTLASS_VARIANTS)


def choose_device(name: str | None) -> str:
    """A device that the library can use, with its index. By default the first GPU, else the CPU."""
    known = [str(info.device) for info in mf.devices()]
    if name is None:
        return "cuda:0" if "cuda:0" in known and torch.cuda.is_available() else "cpu"
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in known:
        raise ValueError(f"--device is {name}, but this build can use only {', '.join(known)} here")
    return chosen


def _sources(args: argparse.Namespace) -> list[tuple[Workload, list[tuple[str, int | None]]]]:
    """Each workload, with the formats and group sizes to run it in."""
    shape = [getattr(args, flag) for flag in _SHAPE]
    suite = args.suite or (args.block and not (args.workload or args.config or any(shape)))
    if sum(map(bool, (suite, args.workload, args.config, any(shape)))) != 1:
        raise ValueError(
            "give one of --suite, --workload, --config, or a shape: --" + ", --".join(_SHAPE)
        )
    given = [
        (name, args.group_size) for name in dict.fromkeys(map(weight_format, args.format or []))
    ]
    if args.config:
        from moefuse.bench._model_config import ModelConfig

        config = ModelConfig(args.config)
        return [(config.workload(args.block), given or [config.format()])]
    if any(shape):
        if missing := [f"--{flag}" for flag, size in zip(_SHAPE, shape, strict=True) if not size]:
            raise ValueError(f"the shape lacks {', '.join(missing)}")
        hidden, intermediate, experts, top_k = shape
        name = f"H{hidden}-I{intermediate}-E{experts}-k{top_k}"
        return [
            (
                Workload(name, hidden, intermediate, experts, top_k, experts),
                given or [("bf16", None)],
            )
        ]
    sources = []
    for name in args.workload or (BLOCK_SUITE if args.block else SUITE_WORKLOADS):
        if name not in WORKLOADS:
            raise ValueError(f"unknown workload {name!r}; known: {', '.join(WORKLOADS)}")
        formats = BLOCK_SUITE[name] if suite and args.block else USUAL_FORMATS[name]
        usual: list[tuple[str, int | None]] = [(format, None) for format in formats]
        # The suite's formats are fixed, so there --format selects among them.
        chosen = [pair for pair in usual if not given or pair in given] if suite else given or usual
        sources.append((WORKLOADS[name], chosen))
    if not any(chosen for _, chosen in sources):
        raise ValueError(f"no layer of the suite has the format {', '.join(args.format)}")
    return sources


def _share(total: int, args: argparse.Namespace, kind: str, what: str) -> int:
    size, rank = getattr(args, f"{kind}_size"), getattr(args, f"{kind}_rank")
    if total % size:
        raise ValueError(f"--{kind}_size is {size}, which does not divide the {what} ({total})")
    if not 0 <= rank < size:
        raise ValueError(f"--{kind}_rank is {rank}, but --{kind}_size is {size}")
    return int(total // size)


def _routing(workload: Workload, args: argparse.Namespace) -> Routing:
    method = args.routing_method or ("deepseek_v3" if args.routine else None)
    options = (args.n_group, args.topk_group, args.routed_scaling_factor, args.use_routing_bias)
    if method is None:
        if any(options):
            raise ValueError("the router's groups, scale and bias need --routing_method")
        return workload.routing
    if not args.routine:
        return Routing(method, *options)
    # FlashInfer's command lines may carry these for any method; only this one reads them.
    if method != "deepseek_v3":
        return Routing(method)
    scale = 2.5 if args.routed_scaling_factor is None else args.routed_scaling_factor
    return Routing(
        method, args.n_group or None, args.topk_group or None, scale, args.use_routing_bias
    )


def _shared(workload: Workload, args: argparse.Namespace) -> Shared | None:
    shared, width = workload.shared, args.shared_intermediate_size
    if (args.shared_bf16 or args.shared_gate) and not width:
        raise ValueError("--shared_bf16 and --shared_gate need --shared_intermediate_size")
    if not args.block:
        if width:
            raise ValueError("--shared_intermediate_size needs --block")
        return None
    if workload.latent:
        raise NotImplementedError(
            f"--block does not time {workload.name}'s latent projections or norms"
        )
    if width:
        shared = Shared(width, args.shared_bf16, args.shared_gate)
    if shared is None:
        return None
    return replace(
        shared, intermediate=_share(shared.intermediate, args, "tp", "shared expert's width")
    )


def _adjust(workload: Workload, args: argparse.Namespace) -> Workload:
    """The workload as the flags change it. Its name says how, so no recorded time is misapplied."""
    local = _share(workload.local_experts, args, "ep", "number of experts")
    offset = args.ep_rank * local if args.local_expert_offset is None else args.local_expert_offset
    changed = replace(
        workload,
        intermediate=_share(workload.intermediate, args, "tp", "intermediate size"),
        local_experts=args.local_num_experts or local,
        expert_offset=offset,
        weight_on_input=workload.weight_on_input or args.use_routing_scales_on_input,
        routing=_routing(workload, args),
        shared=_shared(workload, args),
    )
    if (
        args.activation
        and (name := flashinfer.parse_activation(args.activation)) != workload.activation
    ):
        changed = replace(changed, activation=name, alpha=None, beta=None, limit=None)
    marks: list[Any] = [
        args.tp_size > 1 and f"tp{args.tp_size}",
        changed.local_experts != workload.local_experts and f"local{changed.local_experts}",
        changed.activation != workload.activation and changed.activation,
        args.shared_intermediate_size and f"shared{args.shared_intermediate_size}",
        args.shared_bf16 and "bf16",
        args.shared_gate and "gated",
    ]
    return replace(changed, name="-".join(filter(None, [workload.name, *marks])))


def _routine_formats(args: argparse.Namespace) -> tuple[str, str]:
    if args.format or args.act_format:
        raise ValueError("--routine decides the formats; drop it, or --format and --act_format")
    formats = flashinfer.ROUTINES[args.routine].formats
    if formats == "fp4_mode":
        return flashinfer.FP4_MODES[args.fp4_mode or "nvfp4"]
    if isinstance(formats, str):
        return flashinfer.CUTLASS_VARIANTS[args.cutlass_variant or "base"]
    return formats


def _auto_may_be_fp8(format: str, args: argparse.Namespace) -> bool:
    return format.startswith("fp8") and choose_device(args.device) != "cpu"


def cases(args: argparse.Namespace) -> list[Case]:
    routine = flashinfer.ROUTINES.get(args.routine)
    if routine is None and (args.fp4_mode or args.cutlass_variant):
        raise ValueError(
            "--fp4_mode and --cutlass_variant need --routine; or use --format and --act_format"
        )
    if args.group_size and "int4" not in (args.format or []):
        raise ValueError("--group_size is for --format int4")
    sources, act_format = _sources(args), args.act_format or "auto"
    quantized_input = args.quantized_input or args.input_dtype == "fp8_e4m3"
    if args.block and (routine or quantized_input):
        raise ValueError("--block starts from plain x, so it takes no --routine or quantised input")
    if routine:
        format, act_format = _routine_formats(args)
        sources = [(workload, [(format, None)]) for workload in dict(sources)]
        quantized_input = (quantized_input or routine.quantized_input) and act_format != "bf16"
    for format in {format for _, formats in sources for format, _ in formats}:
        if not mf.is_supported(format, "bf16" if act_format == "auto" else act_format):
            raise NotImplementedError(
                f"{format} weights do not run with {act_format} activations; see `moefuse info`"
            )
        if quantized_input and act_format == "adaptive":
            raise ValueError("--act_format adaptive takes plain x; drop the quantised input")
        if quantized_input and (
            act_format == "bf16" or (act_format == "auto" and not _auto_may_be_fp8(format, args))
        ):
            raise ValueError(
                f"{format} weights would run with bf16 activations, so x cannot be quantised; "
                "give --act_format, or drop --quantized_input and --input_dtype fp8_e4m3"
            )
    return [
        Case(
            _adjust(workload, args),
            format,
            choose_device(args.device),
            act_format,
            group_size=group_size if format == "int4" else None,
            backend=args.backend,
            distribution=args.distribution,
            from_logits=args.from_logits
            or args.block
            or bool(routine.from_logits if routine else args.routing_method),
            input_dtype="bfloat16" if args.input_dtype == "fp8_e4m3" else args.input_dtype,
            quantized_input=quantized_input,
            seed=args.random_seed,
            block=args.block,
        )
        for workload, formats in sources
        for format, group_size in formats
    ]
