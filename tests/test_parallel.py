"""Several ranks, over gloo on the loopback interface, equal one rank."""

import os
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import moefuse as mf
from checkpoint_tools import (
    random_fp8_draft,
    random_model,
    relative_error,
)
from families import build_model, kimi_k3
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._experts import Share
from moefuse.checkpoints._parallel import Parallel
from samples import TWINNED

SCHEMES = ["expert", "expert_all_to_all", "tensor"]
# With FP32 tokens and whole experts, only the order of sums differs, and a rare rounding with it.
LIMIT = 5e-4
# Back ends keep an expert's result in BF16, so its slices round apart: about 2.4e-3 from the whole.
SLICED_LIMIT = 5e-3
WITH_PARTS = ["deepseek-v4", "gemma-4", "kimi-k3", "step-3.7"]


def compare_block(path, group, **options):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    whole = mf.load_block(path, **options)
    x = torch.randn(11, whole.hidden_size, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(11)  # For hash routing.
    expected = whole(x, ids)
    for scheme in SCHEMES:
        block = mf.load_block(path, parallel=scheme, group=group, **options)
        assert block.nbytes < whole.nbytes or scheme == "tensor", (path, scheme)
        sliced = scheme == "tensor" or (scheme == "expert" and whole._stored.shared_expert())
        limit = SLICED_LIMIT if sliced else LIMIT
        # Sharded tokens: unevenly, then all on the last rank, so that the others have none.
        parts = [slice(None)]
        if scheme == "expert_all_to_all":
            parts = [slice(rank, None, ranks), slice(11 if rank == ranks - 1 else 0)]
        for part in parts:
            y = block(x[part], ids[part])
            assert y.shape == x[part].shape
            assert not len(y) or relative_error(y, expected[part]) < limit, (path, scheme)
        assert relative_error(block(x.bfloat16(), ids), whole(x.bfloat16(), ids)) < 0.01, (
            path,
            scheme,
        )
        assert block(x[:0], ids[:0]).shape == x[:0].shape


def compare_model(path, ids):
    options = {"dtype": torch.float32, "progress": False}
    whole = mf.from_pretrained(path, **options)
    for scheme in SCHEMES:
        model = mf.from_pretrained(path, parallel=scheme, **options)
        limit = SLICED_LIMIT if scheme == "tensor" else LIMIT
        mine = ids[dist.get_rank() :] if scheme == "expert_all_to_all" else ids
        assert relative_error(model(mine).logits, whole(mine).logits) < limit
        sharded = scheme == "expert_all_to_all"  # Then the ranks finish at different steps.
        steps = dict.fromkeys(("max_new_tokens", "min_new_tokens"), len(mine) if sharded else 2)
        generated = model.generate(mine, synced_gpus=sharded, **steps)
        assert torch.equal(generated, whole.generate(mine, **steps))
        with pytest.raises(NotImplementedError, match="only a part of its experts"):
            model.save_pretrained(path / "saved")


def run_rank(rank, samples, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{scratch}/store", timedelta(minutes=5), world_size=3, rank=rank
    )
    pair = dist.new_group([1, 2])  # Its ranks are not the global ones.
    for group in [None, pair] if rank else [None]:
        for path in [
            *(samples.path(name) for name in TWINNED),
            scratch / "latent",
            scratch / "two",
            scratch / "mixed",
        ]:
            compare_block(path, group)
        for format in ("nvfp4", "fp8_block"):
            compare_block(samples.path("granitemoe-bf16"), group, quantize=format)
        compare_block(samples.path("mixtral-modelopt-fp8"), group, act_format="fp8_tensor")
    for name in [*WITH_PARTS, "narrow"]:
        compare_block(scratch / name, None)
    compare_model(samples.path("gptoss-mxfp4"), samples.expected("gptoss-mxfp4")["input_ids"])
    compare_model(scratch / "experts-only", samples.expected("gptoss-mxfp4")["input_ids"])

    # Of four experts, the ranks hold 0 and 1, 2, and 3. Each has only those experts' files.
    x = samples.expected("qwen3moe-awq")["moe_input"].float()
    y = mf.load_block(scratch / f"rank{rank}", parallel="expert")(x)
    assert relative_error(y, mf.load_block(samples.path("qwen3moe-awq"))(x)) < LIMIT
    dist.destroy_process_group()


def test_two_and_three_ranks_equal_one(samples, tmp_path):
    pytest.importorskip("transformers")
    random_fp8_draft(128, 192, experts=2).save(tmp_path / "two")  # The third rank has no expert.
    random_model(
        "nemotron_h",
        layers_block_type=["attention", "moe"],
        n_routed_experts=5,
        moe_intermediate_size=48,
        moe_latent_size=32,
        moe_shared_expert_intermediate_size=32,
        mlp_bias=True,
    ).save_pretrained(tmp_path / "latent")
    settings = {"num_local_experts": 2, "num_hidden_layers": 1}
    random_model("minimax", **settings, head_dim=32).save_pretrained(tmp_path / "experts-only")
    # One expert among the INT4 ones is not quantised.
    mixed = samples.draft("qwen2moe-ct-int4-asym")
    for name in [name for name in mixed.tensors if re.search(r"experts\.1\..*weight_shape", name)]:
        prefix, shape = name.removesuffix("_shape"), mixed.tensors[name].tolist()
        mixed.tensors = {k: v for k, v in mixed.tensors.items() if not k.startswith(prefix)}
        mixed.tensors[prefix] = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 8
    mixed.save(tmp_path / "mixed")
    for name in WITH_PARTS:
        build_model(name, tmp_path / "stock" / name).draft.save(tmp_path / name)
    # The third rank has no part of its shared expert, nor of the routed ones' width.
    kimi_k3(moe_intermediate_size=16).draft.save(tmp_path / "narrow")
    for rank, held in enumerate(["01", "2", "3"]):
        samples.draft("qwen3moe-awq").save(
            tmp_path / f"rank{rank}",
            lambda name, held=held: int(bool(re.search(rf"experts\.[^{held}]", name))),
        )
        (tmp_path / f"rank{rank}" / "model-1.safetensors").unlink()
    for name in TWINNED:  # Written here, or each rank would.
        samples.path(name)
    torch.multiprocessing.spawn(run_rank, (samples, tmp_path), nprocs=3)


def tensor_shards(path, ranks, device, act_format):
    stored = StoredBlock(Checkpoint(path), 0)
    schemes = (Parallel("tensor", rank=Share(rank, ranks)) for rank in range(ranks))
    return [Block(stored, Options(act_format=act_format, parallel=p), device) for p in schemes]


@pytest.mark.parametrize("act_format", ["bf16", "auto"])
@pytest.mark.parametrize("intermediate", [1536, 512])
def test_eight_way_split_inside_fp8_blocks(tmp_path, device, intermediate, act_format):
    path = random_fp8_draft(128, intermediate, experts=2).save(tmp_path)
    whole = mf.load_block(path, device=device, act_format="bf16")
    shards = tensor_shards(path, 8, device, act_format)
    assert max(shard.nbytes for shard in shards) < 1.01 * whole.nbytes / 8
    x = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).to(device)
    total = sum(shard.experts(x, whole.router_logits(x)) for shard in shards)
    quantised = act_format == "auto" and device.type == "cuda"
    assert relative_error(total, whole(x)) < (0.07 if quantised else SLICED_LIMIT)


def test_splits_fall_between_scale_groups():
    assert [Share(rank, 2).of(640, 128) for rank in range(2)] == [range(384), range(384, 640)]
    assert [len(Share(rank, 8).of(2880, 32)) for rank in range(8)] == [384] * 2 + [352] * 6
    assert [len(Share(rank, 3).of(128, 128)) for rank in range(3)] == [128, 0, 0]
