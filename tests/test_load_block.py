"""load_block gives the expected values for every dialect, however the files are laid out."""

import re
import shutil
import zlib

import huggingface_hub.errors
import pytest
import torch

import moefuse as mf
from checkpoint_tools import (
    error_limit,
    random_fp8_draft,
    relative_error,
)
from dialects import DIALECTS
from families import RELEASES
from moefuse.checkpoints import _families
from samples import SAMPLES, TWINNED, every_sample


@pytest.fixture
def draft(samples):
    return lambda folder: samples.draft(folder)


@pytest.fixture
def same_block(samples):
    """Asserts that a checkpoint computes exactly what the named original does."""

    def check(path, folder):
        x = samples.expected(folder)["moe_input"]
        original = mf.load_block(samples.path(folder))
        assert torch.equal(mf.load_block(path)(x), original(x))

    return check


def test_every_outside_checkpoint_is_listed(vectors):
    assert {path.parent.name for path in vectors.glob("checkpoints/*/config.json")} == {*TWINNED}


def test_every_family_has_a_sample():
    tested = [_families.FAMILIES[each.family] for each in (*SAMPLES.values(), *RELEASES.values())]
    assert not [name for name, family in _families.FAMILIES.items() if family not in tested]


@every_sample
def test_block_matches_transformers(samples, folder, device):
    expected = samples.expected(folder, device)
    block = mf.load_block(samples.path(folder), device=device)
    x = expected["moe_input"]
    y = block(x)
    assert block.formats == (DIALECTS[SAMPLES[folder].dialect].runs_as,) * 2
    assert y.dtype == x.dtype
    assert relative_error(y, expected["moe_output"]) < error_limit(folder, device)

    routes = block.router(block.router_logits(x))
    ids, order = routes.ids.sort(dim=1)
    assert torch.equal(ids, expected["topk_ids"])
    assert relative_error(routes.weights.gather(1, order), expected["topk_weights"]) < 1e-5


@pytest.mark.parametrize("folder", [name for name in SAMPLES if "fp8" in name])
def test_fp8_weights_with_bf16_activations(samples, folder, device):
    expected = samples.expected(folder, device)
    block = mf.load_block(samples.path(folder), device=device, act_format="bf16")
    assert relative_error(block(expected["moe_input"]), expected["moe_output"]) < 0.015


@pytest.mark.parametrize(
    ("folder", "act_format", "limit"),
    [("mixtral-modelopt-fp8", "fp8_tensor", 0.07), ("qwen3moe-modelopt-nvfp4", "nvfp4", 0.3)],
)
def test_static_activation_scales_are_used(samples, folder, act_format, limit):
    expected = samples.expected(folder)
    block = mf.load_block(samples.path(folder), act_format=act_format)
    assert 0.015 < relative_error(block(expected["moe_input"]), expected["moe_output"]) < limit


@pytest.mark.parametrize(
    ("folder", "format", "bits"),
    [
        ("gptoss-mxfp4", "mxfp4", 4.7),
        ("qwen3moe-ct-nvfp4", "nvfp4", 4.51),
        ("qwen3moe-awq", "int4", 4.19),
        ("mixtral-gptq", "int4", 4.26),
        ("qwen3moe-ct-fp8-block", "fp8_block", 8.01),
    ],
)
def test_weights_stay_packed(samples, draft, folder, format, bits):
    config = draft(folder).config
    block = mf.load_block(samples.path(folder))
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    assert block.formats == (format, format)
    assert 8 * block.nbytes / (3 * block.num_experts * block.hidden_size * width) < bits


def test_any_leading_shape_and_float_dtype(samples, device):
    expected = samples.expected("qwen2moe-ct-int4-asym", device)
    block = mf.load_block(samples.path("qwen2moe-ct-int4-asym"), device=device)
    for dtype in (torch.float16, torch.float32):
        y = block(expected["moe_input"].to(dtype).view(4, 6, -1).transpose(0, 1))
        assert y.dtype == dtype
        assert relative_error(y.transpose(0, 1).flatten(0, 1), expected["moe_output"]) < 0.015
    assert block(expected["moe_input"][:0]).shape == (0, 128)


@pytest.mark.parametrize(
    ("format", "limit"),
    [
        *((name, 0.07) for name in ("fp8_tensor", "fp8_channel", "fp8_block", "mxfp8")),
        *((name, 0.3) for name in ("nvfp4", "mxfp4", "mxint4", "int4")),
    ],
)
def test_quantize_while_loading(samples, draft, device, format, limit):
    """Equal to quantising the stacked weights by hand."""
    expected = samples.expected("granitemoe-bf16", device)
    size = 32 if format == "int4" else None
    block = mf.load_block(
        samples.path("granitemoe-bf16"),
        device=device,
        quantize=format,
        group_size=size,
        act_format="bf16",
    )
    tensors = draft("granitemoe-bf16").tensors
    w1, w2 = (
        tensors[f"model.layers.0.block_sparse_moe.{name}_linear.weight"].to(device)
        for name in ("input", "output")
    )
    gate, up, down = (
        mf.quantize(w.contiguous(), format, group_size=size) for w in (*w1.chunk(2, 1), w2)
    )
    tied = format in ("fp8_tensor", "nvfp4")  # Gate and up share their global scale.
    first = mf.quantize(w1, format) if tied else (gate, up)
    layer = mf.MoE(first, down, router=block.router, act_format="bf16")
    x = expected["moe_input"]
    assert block.formats == (format, format)
    assert torch.equal(block(x), layer(x, block.router_logits(x)))
    assert relative_error(block(x), expected["moe_output"]) < limit


@pytest.mark.gpu
def test_a_block_moves_between_devices(samples):
    expected = samples.expected("gptoss-mxfp4")
    block = mf.load_block(samples.path("gptoss-mxfp4")).cuda()
    assert relative_error(block(expected["moe_input"].cuda()).cpu(), expected["moe_output"]) < 0.015
    assert relative_error(block.cpu()(expected["moe_input"]), expected["moe_output"]) < 0.015


@pytest.mark.parametrize("folder", ["qwen3moe-ct-nvfp4", "gptoss-mxfp4"])
def test_weights_and_scales_in_different_shards(draft, same_block, tmp_path, folder):
    same_block(draft(folder).save(tmp_path, lambda name: zlib.crc32(name.encode()) % 3), folder)


def test_other_layers_shards_are_not_opened(draft, same_block, tmp_path):
    draft("mixtral-bf16").save(tmp_path, lambda name: int("moe" in name))
    (tmp_path / "model-0.safetensors").unlink()
    same_block(tmp_path, "mixtral-bf16")


def test_a_hub_name_downloads_only_the_shards_it_needs(draft, same_block, tmp_path, monkeypatch):
    remote = draft("mixtral-bf16").save(tmp_path / "remote", lambda name: int("moe" in name))
    snapshot = tmp_path / "commit"
    snapshot.mkdir()

    def download(name, file, revision):
        assert name == "maker/model"
        assert revision == (None if file == "config.json" else "commit")
        if not (remote / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return shutil.copy(remote / file, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    same_block("maker/model", "mixtral-bf16")
    assert [path.name for path in snapshot.glob("*.safetensors")] == ["model-1.safetensors"]


def test_experts_are_ordered_by_number(samples, draft, tmp_path):
    """As strings, 10 would come before 2."""
    source = draft("mixtral-bf16")
    source.config["num_local_experts"] = 12
    for name, tensor in list(source.tensors.items()):
        if found := re.search(r"experts\.(\d)", name):
            source.tensors[name] = tensor * 0
            source.tensors[name.replace(found[0], f"experts.{int(found[1]) + 4}")] = tensor * 0
            source.tensors[name.replace(found[0], f"experts.{int(found[1]) + 8}")] = tensor
        elif name.endswith("moe.gate.weight"):
            source.tensors[name] = tensor.repeat(3, 1)
    expected = samples.expected("mixtral-bf16")
    routes = mf.Routes(expected["topk_ids"] + 8, expected["topk_weights"])
    y = mf.load_block(source.save(tmp_path)).experts(expected["moe_input"], routes)
    assert relative_error(y, expected["moe_output"]) < 0.015


def test_json_with_bom_and_crlf(draft, same_block, tmp_path):
    draft("nemotronh-modelopt-nvfp4").save(tmp_path, lambda name: 0)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b", ", b",\r\n") + b"\r\n\r\n")
    same_block(tmp_path, "nemotronh-modelopt-nvfp4")


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_multimodal_wrapper(draft, same_block, tmp_path, root):
    source = draft("kimik2-ct-int4-g32")
    source.config = {
        "model_type": "kimi_k25",
        "text_config": source.config | {"model_type": "kimi_k2"},
    }
    source.rename(lambda name: re.sub(r"^model\.", root, name))
    same_block(source.save(tmp_path), "kimik2-ct-int4-g32")


@pytest.mark.parametrize(
    ("folder", "name"),
    [("mixtral-gptq", "quantize_config.json"), ("qwen3moe-awq", "quant_config.json")],
)
def test_settings_in_a_side_file(draft, same_block, tmp_path, folder, name):
    source = draft(folder)
    source.side_files[name] = source.config.pop("quantization_config")
    del source.side_files[name]["quant_method"]
    same_block(source.save(tmp_path), folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "FP8"}}},
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {
                "g": {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
            },
        },
    ],
)
def test_fp8_per_tensor_in_other_dialects(draft, same_block, tmp_path, settings):
    source = draft("mixtral-modelopt-fp8")
    source.config["quantization_config"] = settings
    source.tensors = {name: torch.atleast_1d(tensor) for name, tensor in source.tensors.items()}
    same_block(source.save(tmp_path), "mixtral-modelopt-fp8")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_fp8_block_scales_as_exponents(tmp_path, dtype):
    floats, exponents = random_fp8_draft(256, 144, 2), random_fp8_draft(256, 144, 2)
    for name, tensor in floats.tensors.items():
        if name.endswith("scale_inv"):
            power = tensor.log2().round()
            tensor.copy_(2**power)
            exponents.tensors[name] = (power + 127).to(torch.uint8).view(dtype)
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    expected = mf.load_block(floats.save(tmp_path / "floats"))(x)
    assert torch.equal(mf.load_block(exponents.save(tmp_path / "exponents"))(x), expected)


def test_gptq_v2_zero_points(draft, same_block, tmp_path):
    source = draft("mixtral-gptq")
    source.config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    for name, tensor in source.tensors.items():
        if name.endswith("qzeros"):
            tensor.view(torch.uint8).add_(0x11)
    same_block(source.save(tmp_path), "mixtral-gptq")


@pytest.mark.parametrize("projection", ["w3", "w2"])
def test_zero_points_that_only_the_last_expert_needs(draft, tmp_path, projection):
    source = draft("mixtral-gptq")
    source.config["quantization_config"] |= {"checkpoint_format": "gptq_v2", "sym": False}
    zeros = {name: tensor for name, tensor in source.tensors.items() if name.endswith("qzeros")}
    for tensor in zeros.values():
        tensor.view(torch.uint8).fill_(0x88)
    without = mf.load_block(source.save(tmp_path / "without"))
    (name,) = (name for name in zeros if f"experts.3.{projection}." in name)
    zeros[name].view(torch.uint8).fill_(0x77)
    block = mf.load_block(source.save(tmp_path / "with"))
    assert block.nbytes > without.nbytes
    first, last = (block.experts.unpack_expert(row) for row in (0, 3))
    for expert, zero_point in ((first, 0), (last, -1)):
        needs, other = (expert["w1"][1], expert["w2"])[:: 1 if projection == "w3" else -1]
        assert (needs.zero_point == zero_point).all() and other.zero_point is None


def test_gptq_biases_of_zeros(draft, same_block, tmp_path):
    source = draft("mixtral-gptq")
    for name, tensor in list(source.tensors.items()):
        if name.endswith("scales"):
            source.tensors[name.replace("scales", "bias")] = torch.zeros_like(tensor[0])
    same_block(source.save(tmp_path), "mixtral-gptq")


def test_int4_with_one_group_a_row(draft, tmp_path):
    """H is 128 and I is 192, so the layer gets groups of 128 in W1 and of 64 in W2."""
    source = draft("mixtral-gptq")
    scales = [name for name in source.tensors if name.endswith("scales")]
    for name in scales:
        source.tensors[name][1:] = source.tensors[name][0]
    grouped = mf.load_block(source.save(tmp_path / "grouped"))
    source.config["quantization_config"]["group_size"] = -1
    for name, tensor in source.tensors.items():
        if name.endswith(("scales", "qzeros")):
            source.tensors[name] = tensor[:1]
        elif name.endswith("g_idx"):
            tensor.zero_()
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    assert relative_error(mf.load_block(source.save(tmp_path / "rows"))(x), grouped(x)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_unquantised_weights_of_any_float_dtype(samples, draft, tmp_path, dtype):
    source = draft("llama4-bf16")
    source.tensors = {name: tensor.to(dtype) for name, tensor in source.tensors.items()}
    expected = samples.expected("llama4-bf16")
    y = mf.load_block(source.save(tmp_path))(expected["moe_input"])
    assert relative_error(y, expected["moe_output"]) < 0.015


def test_w1_and_w2_in_different_formats(samples, draft, tmp_path, device):
    source = draft("qwen3moe-ct-mxfp4")
    for expert in range(4):
        prefix = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
        parts = (source.tensors.pop(f"{prefix}_{role}")[None] for role in ("packed", "scale"))
        source.tensors[prefix] = mf.QuantizedTensor("mxfp4", *parts).dequantize()[0].bfloat16()
    expected = samples.expected("qwen3moe-ct-mxfp4", device)
    block = mf.load_block(source.save(tmp_path), device=device)
    assert block.formats == ("mxfp4", "bf16")
    assert relative_error(block(expected["moe_input"]), expected["moe_output"]) < 0.015


def test_quark_names_for_gpt_oss(draft, same_block, tmp_path):
    source = draft("gptoss-mxfp4")
    settings = draft("deepseekv3-quark-mxfp4").config["quantization_config"]
    source.config["quantization_config"] = settings
    source.tensors = {k: v.flatten(2) if "blocks" in k else v for k, v in source.tensors.items()}
    for old, new in (("_blocks", ".weight"), ("_scales", ".weight_scale"), ("_bias", ".bias")):
        source.rename(lambda name, old=old, new=new: name.replace(old, new))
    same_block(source.save(tmp_path), "gptoss-mxfp4")


@pytest.mark.parametrize(("format", "algorithm"), [("nvfp4", "NVFP4"), ("fp8_tensor", "FP8")])
def test_modelopt_stacks_with_k_in_the_middle(draft, tmp_path, format, algorithm):
    """Llama-4: packed along the middle axis, with one multiplier for all experts."""
    packed, plain = draft("llama4-bf16"), draft("llama4-bf16")
    packed.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    for part in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.feed_forward.experts.{part}"
        weights = packed.tensors[name].mT.contiguous()
        multiplier = 2.0 ** (weights.abs().max() / 448).log2().ceil().item()  # Exact in BF16.
        made = mf.quantize(weights, format, tensor_scale=torch.full((4,), multiplier))
        plain.tensors[name] = made.dequantize().mT.bfloat16()
        packed.tensors[name] = (made.data.view(torch.uint8) if format == "nvfp4" else made.data).mT
        packed.tensors[f"{name}_weight_scale"] = torch.tensor(multiplier)
        if format == "nvfp4":
            packed.tensors[f"{name}_weight_scale"] = made.scale.mT
            packed.tensors[f"{name}_weight_scale_2"] = torch.tensor(multiplier)
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    block = mf.load_block(packed.save(tmp_path / "packed"))
    assert block.formats == (format, format)
    assert relative_error(block(x), mf.load_block(plain.save(tmp_path / "plain"))(x)) < 2e-3


def test_stacked_fp8_blocks_whose_up_half_starts_inside_a_block(tmp_path, device):
    generator = torch.Generator().manual_seed(0)
    packed, plain = random_fp8_draft(256, 192, 3), random_fp8_draft(256, 192, 3)
    prefix = "model.layers.0.mlp"
    for each in (packed, plain):
        each.tensors = {f"{prefix}.gate.weight": each.tensors[f"{prefix}.gate.weight"]}
    for part, shape, grid in (("gate_up", (384, 256), (3, 2)), ("down", (256, 192), (2, 2))):
        name = f"{prefix}.experts.{part}_proj"
        codes = torch.randn(3, *shape, generator=generator).to(torch.float8_e4m3fn)
        scale = 2.0 ** torch.randint(-6, -2, (3, *grid), generator=generator)
        packed.tensors |= {name: codes, f"{name}_scale_inv": scale}
        plain.tensors[name] = mf.QuantizedTensor("fp8_block", codes, scale).dequantize()
    x = torch.randn(8, 256, generator=generator).to(device)
    blocks = [
        mf.load_block(each.save(tmp_path / name), device=device, act_format="bf16")
        for name, each in (("packed", packed), ("plain", plain))
    ]
    assert relative_error(blocks[0](x), blocks[1](x)) < 5e-3


def test_formats_are_reported_by_their_own_names(samples):
    block = mf.load_block(samples.path("mixtral-bf16"), quantize="fp8_token")
    assert block.formats == ("fp8_channel", "fp8_channel")
