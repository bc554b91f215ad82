"""A state dict holds every weight of a block or model, and brings it into another."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load, save

import moefuse as mf
from samples import SAMPLES


def other_weights(draft):
    """Of the same formats. Every scale and every code changes."""
    for name, tensor in draft.tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            draft.tensors[name] = tensor * 0.5
        elif tensor.ndim > 1:
            draft.tensors[name] = tensor.view(torch.uint8).flip(0).view(tensor.dtype)
    return draft


def result(block):
    x = torch.randn(9, block.hidden_size, generator=torch.Generator().manual_seed(0))
    return block(x.to(block.device), torch.arange(9, device=block.device))


@pytest.mark.parametrize("folder", SAMPLES)
def test_a_block_becomes_another(samples, tmp_path, folder, device):
    static = {"act_format": "fp8_tensor"} if folder == "mixtral-modelopt-fp8" else {}
    first = mf.load_block(samples.path(folder), device=device, **static)
    second = mf.load_block(
        other_weights(samples.draft(folder)).save(tmp_path), device=device, **static
    )
    shutil.rmtree(tmp_path)
    expected, own, state = result(first), result(second), copy.deepcopy(second.state_dict())
    assert not torch.equal(own, expected)
    second.load_state_dict(load(save(first.state_dict())))
    assert torch.equal(result(second), expected)
    second.load_state_dict(state)
    assert torch.equal(result(second), own)


def test_a_quantised_model_keeps_its_experts_packed(samples, tmp_path, device):
    options = {"quantize": "nvfp4", "device": device, "progress": False}
    first = mf.from_pretrained(samples.path("mixtral-bf16"), **options)
    with torch.inference_mode():
        second = mf.from_pretrained(
            other_weights(samples.draft("mixtral-bf16")).save(tmp_path), **options
        )
        torch.save(first.state_dict(), tmp_path / "state.pt")
        assert (tmp_path / "state.pt").stat().st_size < 1.1 * first.get_memory_footprint()
        second.load_state_dict(torch.load(tmp_path / "state.pt"))
    ids = torch.arange(3, 12, device=device)[None]
    assert torch.equal(second(ids).logits, first(ids).logits)


def test_a_state_that_does_not_fit_is_named(samples):
    block = mf.load_block(samples.path("mixtral-bf16"), quantize="mxint4")
    state, before, key = block.state_dict(), result(block), "experts.w2.mxint4.scale"
    other = mf.load_block(samples.path("mixtral-bf16"), quantize="mxfp4").state_dict()
    for wrong, message in [
        (other, rf"(?s)Missing.*{key}.*Unexpected.*w2\.mxfp4\.scale"),
        (state | {key: state[key][1:]}, f"{key} has shape"),
        (state | {key: state[key].float() * 1.001}, f"{key} is torch.float32"),
        (state | {key: None}, f"{key} is not a tensor"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            block.load_state_dict(wrong)
        assert torch.equal(result(block), before)
    block.load_state_dict({key: state[key].float() * 2}, strict=False)
    assert torch.equal(result(block), before * 2)


def test_a_model_is_not_pickled(samples, tmp_path):
    model = mf.from_pretrained(samples.path("mixtral-bf16"), progress=False)
    with pytest.raises(TypeError, match="use save_pretrained or state_dict"):
        torch.save(model, tmp_path / "model.pt")
    with pytest.raises(TypeError, match="deep-copied"):
        copy.deepcopy(model)
    ids = torch.arange(3, 8)[None]
    assert torch.equal(copy.copy(model)(ids).logits, model(ids).logits)


@pytest.mark.gpu
def test_a_move_and_a_graph_keep_what_was_loaded(samples, tmp_path):
    folder = "qwen2moe-ct-int4-asym"
    first = mf.load_block(samples.path(folder), device="cuda")
    second = mf.load_block(other_weights(samples.draft(folder)).save(tmp_path), device="cuda")
    x, graph = torch.randn(3, first.hidden_size, device="cuda"), torch.cuda.CUDAGraph()
    second(x)
    with torch.cuda.graph(graph):
        y = second(x)
    second.load_state_dict(first.state_dict())
    graph.replay()
    assert torch.equal(y, first(x))
    assert torch.equal(result(second.cpu()), result(first.cpu()))
