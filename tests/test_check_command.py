"""`moefuse check`."""

import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_fp8_draft
from moefuse._plain import decode
from moefuse.checkpoints import _check
from moefuse.checkpoints._matrix import Matrix
from moefuse.cli import main
from samples import every_sample

FOUR_BITS = ["qwen3moe-ct-nvfp4", "kimik2-ct-int4-g32", "gptoss-mxfp4"]


@every_sample
def test_good_checkpoints_pass(samples, folder, device, capsys):
    assert main(["check", str(samples.path(folder)), "--device", str(device)]) == 0
    assert "1 of 1 blocks passed" in capsys.readouterr().out


def test_the_report_has_format_size_and_error(samples, capsys):
    main(["check", str(samples.path("mixtral-bf16")), "--device", "cpu"])
    assert re.search(r"0 +bf16 +bf16 +0\.49 MB +0\.[1-9]\d% +1\.5% +ok", capsys.readouterr().out)


def test_a_wrong_layer_fails(samples, capsys, monkeypatch):
    call = mf.MoE.__call__
    monkeypatch.setattr(mf.MoE, "__call__", lambda *given, **named: call(*given, **named) * 1.03)
    assert main(["check", str(samples.path("mixtral-bf16"))]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_nan_weights_fail(samples, tmp_path):
    source = samples.draft("mixtral-bf16")
    source.tensors["model.layers.0.block_sparse_moe.experts.2.w2.weight"][0, 0] = torch.nan
    assert main(["check", str(source.save(tmp_path))]) == 1


@pytest.mark.parametrize("broken", [None, 0, 77, 127])
def test_every_expert_is_checked(tmp_path, broken):
    """One token reaches two of the 128 experts through the router."""
    source = random_fp8_draft(128, 128, 128)
    if broken is not None:
        codes = source.tensors[f"model.layers.0.mlp.experts.{broken}.up_proj.weight"]
        codes.view(torch.uint8)[5, 9] = 0x7F
    status = main(["check", str(source.save(tmp_path)), "--tokens", "1", "--device", "cpu"])
    assert status == (0 if broken is None else 1)


@pytest.mark.parametrize("lost", [0.05, 0.5])
@pytest.mark.parametrize("where", ["end", "middle"])
def test_a_shard_with_a_stretch_of_zeros_fails(tmp_path, capsys, where, lost):
    """As a download leaves a file whose room it reserved first."""
    path = random_fp8_draft(128, 128, 8).save(tmp_path) / "model.safetensors"
    data = bytearray(path.read_bytes())
    size = int(lost * len(data))
    start = len(data) - size if where == "end" else len(data) // 3
    data[start : start + size] = bytes(size)
    path.write_bytes(data)
    assert main(["check", str(tmp_path), "--device", "cpu"]) == 1
    assert re.search(r"model\.safetensors: \S+experts\.\d.* zero bytes", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["gate.weight", "experts.1.down_proj.weight_scale_inv"])
def test_a_router_or_scales_of_zeros_fail(tmp_path, capsys, name):
    source = random_fp8_draft(128, 128, 4)
    source.tensors[f"model.layers.0.mlp.{name}"].zero_()
    assert main(["check", str(source.save(tmp_path)), "--device", "cpu"]) == 1
    assert f"{name} has a long run of zero bytes" in capsys.readouterr().out


@every_sample
def test_zeroed_codes_fail_in_every_dialect(samples, tmp_path, capsys, folder):
    source = samples.draft(folder)
    names = [name for name in source.tensors if re.search(r"experts\.|put_linear", name)]
    name = max(names, key=lambda name: ("shared" not in name, source.tensors[name].nbytes, name))
    tensor = source.tensors[name].view(torch.uint8)
    (tensor[-1] if tensor.dim() > 2 else tensor).zero_()
    assert main(["check", str(source.save(tmp_path)), "--device", "cpu"]) == 1
    assert name in capsys.readouterr().out


def test_a_few_rows_of_zeros_pass(tmp_path):
    """Real models have dead and padded rows."""
    source = random_fp8_draft(128, 128, 4)
    source.tensors["model.layers.0.mlp.experts.3.up_proj.weight"].view(torch.uint8)[-12:] = 0
    assert main(["check", str(source.save(tmp_path)), "--device", "cpu"]) == 0


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["gate.weight", "gate.e_score_correction_bias"])
def test_the_router_must_be_finite(samples, tmp_path, capsys, name, value):
    source = samples.draft("deepseekv3-fp8-block")
    (tensor,) = (tensor for key, tensor in source.tensors.items() if key.endswith(f"mlp.{name}"))
    tensor.view(-1)[0] = value
    assert main(["check", str(source.save(tmp_path))]) == 1
    assert "router is not finite" in capsys.readouterr().out


@pytest.mark.parametrize("folder", FOUR_BITS)
def test_the_fast_mode_passes(samples, folder, device, capsys):
    flags = ["--device", str(device), "--act_format", "fp8_token", "--allow_requantize"]
    assert main(["check", str(samples.path(folder)), *flags]) == 0
    assert "fp8_token" in capsys.readouterr().out


@pytest.mark.parametrize("folder", FOUR_BITS)
@pytest.mark.parametrize(("tokens", "row"), [(2, r"bf16 .* 1\.5%"), (1024, r"fp8_token .* 12\.0%")])
def test_adaptive_blocks_have_the_limit_of_their_plan(samples, folder, device, tokens, row, capsys):
    flags = f"--device {device} --act_format adaptive --allow_requantize --tokens {tokens}"
    assert main(["check", str(samples.path(folder)), *flags.split()]) == 0
    assert re.search(row, capsys.readouterr().out)


@pytest.mark.parametrize("format", ["nvfp4", "mxint4"])
def test_the_reference_rounds_as_the_fast_mode_does(format):
    weights = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    matrix = Matrix.of("bf16", weights).quantized(format, None, weights.device)
    rounded = _check._project(matrix, torch.eye(64), to_fp8=True).T
    expected = decode(mf.quantize(weights[None], format), 0, to_fp8=True)
    torch.testing.assert_close(rounded, expected.float())


def test_a_refusal_is_one_line(tmp_path, capsys):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert main(["check", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "GGUF is not supported" in line
