"""`moefuse check`."""

import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import FOLDERS, Draft
from moefuse.cli import main


@pytest.mark.parametrize("folder", FOLDERS)
def test_good_checkpoints_pass(vectors, folder, device, capsys):
    assert main(["check", str(vectors / "checkpoints" / folder), "--device", str(device)]) == 0
    assert "1 of 1 blocks passed" in capsys.readouterr().out


def test_the_report_has_format_size_and_error(vectors, capsys):
    main(["check", str(vectors / "checkpoints" / "mixtral-bf16"), "--device", "cpu"])
    assert re.search(r"0 +bf16 +bf16 +0\.49 MB +0\.[1-9]\d% +1\.5% +ok", capsys.readouterr().out)


def test_a_wrong_layer_fails(vectors, capsys, monkeypatch):
    call = mf.MoE.__call__
    monkeypatch.setattr(mf.MoE, "__call__", lambda *arguments: call(*arguments) * 1.03)
    assert main(["check", str(vectors / "checkpoints" / "mixtral-bf16")]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_nan_weights_fail(vectors, tmp_path):
    source = Draft.read(vectors / "checkpoints" / "mixtral-bf16")
    source.tensors["model.layers.0.block_sparse_moe.experts.2.w2.weight"][0, 0] = torch.nan
    assert main(["check", str(source.save(tmp_path))]) == 1


def test_a_refusal_is_one_line(vectors, capsys):
    assert main(["check", str(vectors / "checkpoints" / "gptoss-mxfp4" / "experts.gguf")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "GGUF is not supported" in line
