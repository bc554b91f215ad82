"""`moefuse bench`, `tune`, `info` and `demo` as a user runs them."""

import csv
import json
import re
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import moefuse as mf
from moefuse.bench import _results as results
from moefuse.bench._model_config import ModelConfig
from moefuse.bench._workloads import WORKLOADS
from moefuse.cli import main
from moefuse.fuzz._trial import Outcome

SHAPE = "--hidden_size 128 --intermediate_size 128 --num_experts 8 --top_k 2"
NAME = "H128-I128-E8-k2"
PERF = re.compile(
    r"\[PERF\] moefuse {8}:: median time \d+\.\d{3} ms; std \d+\.\d{3} ms; "
    r"achieved tflops \d+\.\d{3} TFLOPs/sec; achieved tb_per_sec \d+\.\d{3} TB/sec"
)
BASELINE = "workload,format,tokens,active_experts,best_peer,best_peer_us\n"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command, by default on the CPU; gives its exit status and the CSV's rows."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        try:
            status = main(
                [
                    "bench",
                    "--device",
                    "cpu",
                    "-n",
                    "2",
                    "--output_path",
                    "out.csv",
                    *shlex.split(flags),
                ]
            )
        except SystemExit as exit:
            status = exit.code
        path = tmp_path / "out.csv"
        return status, list(csv.DictReader(path.open(newline=""))) if path.exists() else []

    return run


def as_windows_saves_it(text):
    return ("\ufeff\n" + text + "\n\n").replace("\n", "\r\n").encode()


def columns(row, expected):
    return {name: row[name] for name in expected}


def test_columns_hold_what_ran(bench, device, capsys):
    status, (row,) = bench(
        f"-R trtllm_fp4_block_scale_moe {SHAPE} --num_tokens 4 --fp4_mode mxfp4_mxfp8 "
        f"--device {device} --activation-type RELU2 --n_group 2 --topk_group 1 --use_routing_bias "
        "--local_num_experts 4 --local_expert_offset 4 --use_routing_scales_on_input "
        "--use_shuffled_weight --weight_layout 2 --weight_dtype fp8_e4m3 --input_dtype float16 "
        "--use_cupti --use_cuda_events --enable_pdl -vv --use_functional_api --refcheck "
        "--random_seed 7 -d 1 --case_tag '=a, \"b\"' --generate_repro_command"
    )
    expected = {
        "routine": "trtllm_fp4_block_scale_moe", "backend": "moefuse", "num_tokens": "4",
        "resolved_backend": mf.backends(device)[0], "hidden_size": "128", "num_experts": "8",
        "top_k": "2", "n_group": "2", "topk_group": "1", "routed_scaling_factor": "2.5",
        "local_expert_offset": "4", "local_num_experts": "4", "routing_method": "deepseek_v3",
        "use_routing_bias": "True", "use_routing_scales_on_input": "True", "weight_dtype": "mxfp4",
        "activation_type": "Relu2", "fp4_mode": "mxfp4_mxfp8", "quantized_input": "True",
        "input_dtype": "float16", "use_shuffled_weight": "False", "weight_layout": "0",
        "use_cupti": "False", "refcheck": "True", "no_cuda_graph": str(device.type == "cpu"),
        "cold_l2_cache": "False", "random_seed": "7", "case_tag": "'=a, \"b\"", "status": "ok",
    }  # fmt: skip
    assert status == 0 and columns(row, expected) == expected
    seconds = float(row["median_time"]) / 1e3
    assert float(row["tflops"]) == pytest.approx(float(row["flops"]) / seconds / 1e12, rel=1e-12)
    assert float(row["tb_per_sec"]) == pytest.approx(
        float(row["bytes"]) / seconds / 1e12, rel=1e-12
    )
    assert '=a, "b"' in shlex.split(row["repro_command"])
    assert len(PERF.findall(capsys.readouterr().out)) == 1


@pytest.mark.parametrize(
    ("flags", "format", "act_format", "routing"),
    [
        ("trtllm_fp4_block_scale_moe", "nvfp4", "nvfp4", "deepseek_v3"),
        (
            "trtllm_fp4_block_scale_moe --fp4_mode mxfp4_bf16 --routing_method topk",
            "mxfp4",
            "bf16",
            "topk",
        ),
        (
            "trtllm_fp8_block_scale_moe --routing_method renormalize",
            "fp8_block",
            "fp8_block",
            "renormalize",
        ),
        (
            "trtllm_fp8_per_tensor_scale_moe --routing_method llama4 --top_k 1 --n_group 0",
            "fp8_tensor",
            "fp8_tensor",
            "llama4",
        ),
        ("trtllm_bf16_moe --routing_method renormalize_naive", "bf16", "bf16", "renormalize_naive"),
        ("trtllm_mxint4_block_scale_moe", "mxint4", "bf16", "deepseek_v3"),
        ("cutlass_fused_moe --input_dtype float16", "bf16", "bf16", "precomputed"),
        ("cutlass_fused_moe --cutlass_variant fp8", "fp8_tensor", "fp8_tensor", "precomputed"),
        (
            "cutlass_fused_moe --cutlass_variant nvfp4 --quantized_input",
            "nvfp4",
            "nvfp4",
            "precomputed",
        ),
        ("unified_nvfp4_moe", "nvfp4", "nvfp4", "precomputed"),
    ],
)
def test_each_routine_runs_its_formats(bench, flags, format, act_format, routing):
    status, (row,) = bench(f"{SHAPE} --num_tokens 3 --routine {flags}")
    assert (status, row["format"], row["act_format"], row["routing_method"]) == (
        0,
        format,
        act_format,
        routing,
    )


def test_a_format_is_recorded_by_its_own_name(bench):
    status, (row,) = bench(
        f"{SHAPE} --tokens 3 --format fp8_token,fp8_channel --act_format fp8_token "
        "--input_dtype fp8_e4m3"
    )
    expected = {"format": "fp8_channel", "weight_dtype": "fp8_channel", "quantized_input": "True"}
    assert status == 0 and columns(row, expected) == expected


def test_an_adaptive_row_has_the_format_and_the_work_of_its_plan(bench, capsys):
    def rows(act_format, tokens):
        Path("out.csv").unlink(missing_ok=True)
        status, rows = bench(f"{SHAPE} --format nvfp4 --act_format {act_format} --tokens {tokens}")
        assert status == 0
        return [columns(row, ["act_format", "fp4_mode", "error", "bound_us"]) for row in rows]

    assert rows("adaptive", "3,1024") == rows("bf16", 3) + rows("fp8_token", 1024)
    assert "nvfp4 x adaptive" in " ".join(capsys.readouterr().out.split())


def test_parallel_flags_take_this_ranks_share(bench):
    _, (row,) = bench(f"{SHAPE} --tokens 3 --tp_size 2 --ep_size 4 --ep_rank 3")
    expected = {
        "intermediate_size": "64",
        "local_num_experts": "2",
        "local_expert_offset": "6",
        "workload": f"{NAME}-tp2-local2",
    }
    assert columns(row, expected) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SHAPE} --activation-type Swish", "unknown activation 'Swish'"),
        (f"{SHAPE} --format fp5", "fp5"),
        (f"{SHAPE} --format mxint4 --act_format nvfp4", "do not run with nvfp4"),
        (f"{SHAPE} --format mxfp4 --act_format adaptive --quantized_input", "takes plain x"),
        (f"{SHAPE} --quantized_input", "bf16 weights would run with bf16 activations"),
        (f"{SHAPE} --format fp8_block --input_dtype fp8_e4m3", "x cannot be quantised"),
        (f"{SHAPE} --format mxfp8 --act_format bf16 --quantized_input", "x cannot be quantised"),
        (f"{SHAPE} --tokens 1,0", "'0' is not a positive"),
        (f"{SHAPE} --top_k 9", "only 8 experts"),
        (f"{SHAPE} --tp_size 3", "does not divide"),
        (f"{SHAPE} --n_group 2", "need --routing_method"),
        (f"{SHAPE} --fp4_mode nvfp4", "need --routine"),
        (f"{SHAPE} --device cuda:99", "cuda:99"),
        (f"{SHAPE} --tokens 1 --backend abacus", "abacus"),
        (f"{SHAPE} --tokens 1 --num_experts 2048 --hidden_size 100000000", "GB, but cpu has"),
        (f"{SHAPE} --tokens 2000000000", "GB, but cpu has"),
        (f"{SHAPE} --tokens 100000000000", "the limit is 2147483647"),
        (f"{SHAPE} --peers abacus", "unknown peer"),
        (f"{SHAPE} --plot missing/chart.png", "cannot write"),
        (f"{SHAPE} --markdown out.csv", "named twice"),
        (f"{SHAPE} --suite", "give one of"),
        (f"{SHAPE} --frobnicate", "--frobnicate"),
        ("--hidden_size 128", "lacks --intermediate_size"),
        ("--workload abacus", "unknown workload"),
        ("--suite --format int4", "no layer of the suite"),
    ],
)
def test_bad_flags_fail_by_name(bench, capsys, flags, message):
    status, rows = bench(flags)
    assert status != 0 and not any(row["median_time"] for row in rows)
    assert message in "".join(capsys.readouterr())


def test_scales_of_the_wrong_length_fail_the_case_and_the_rest_runs(bench, monkeypatch):
    def quantize(*args, honest=mf.quantize, **options):
        whole = honest(*args, **options)
        return replace(whole, scale=whole.scale[..., 1:].contiguous())

    monkeypatch.setattr(mf, "quantize", quantize)
    status, (bad, good) = bench(f"{SHAPE} --tokens 2 --format mxfp4,bf16")
    assert (status, bad["status"], bad["median_time"], good["status"]) == (1, "failed", "", "ok")
    assert "scale" in bad["note"]


@pytest.mark.parametrize(
    ("flags", "status", "verdict"), [("", 1, "failed"), ("--allow_output_mismatch", 0, "mismatch")]
)
def test_a_wrong_result_is_never_reported_as_right(bench, monkeypatch, flags, status, verdict):
    honest = mf.MoE.__call__
    monkeypatch.setattr(mf.MoE, "__call__", lambda *args, **kw: honest(*args, **kw).neg_())
    got, (row,) = bench(f"{SHAPE} --tokens 2 --refcheck {flags}")
    assert (got, row["status"], bool(row["median_time"])) == (
        status,
        verdict,
        verdict == "mismatch",
    )


@pytest.mark.parametrize("save", [str.encode, as_windows_saves_it])
def test_a_test_list_runs_past_a_bad_line(bench, tmp_path, capsys, save):
    lines = [
        "# Two good cases.",
        f"--routine cutlass_fused_moe {SHAPE} --num_tokens 2 --case_tag 'first case'",
        "",
        "--routine BatchDecodeWithPagedKVCacheWrapper",
        f"  -R trtllm_bf16_moe {SHAPE} --num_tokens 3 --random_seed 2",
    ]
    (tmp_path / "cases.txt").write_bytes(save("\n".join(lines)))
    status, rows = bench("--testlist cases.txt --random_seed 1")
    found = [
        (row["case_tag"], row["num_tokens"], row["random_seed"], row["status"]) for row in rows
    ]
    assert found == [("first case", "2", "1", "ok"), ("", "3", "2", "ok")]
    printed = capsys.readouterr().out
    assert status == 1 and printed.count("[ERROR] cases.txt, line") == 1
    assert len(PERF.findall(printed)) == 2


@pytest.mark.parametrize("save", [str.encode, as_windows_saves_it])
def test_a_config_gives_shape_routing_and_format(bench, tmp_path, save):
    config = {
        "model_type": "deepseek_v3", "hidden_size": 256, "intermediate_size": 999,
        "moe_intermediate_size": 128, "n_routed_experts": 16, "num_experts_per_tok": 2,
        "n_group": 4, "topk_group": 2,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }  # fmt: skip
    (tmp_path / "config.json").write_bytes(save(json.dumps(config, indent=1)))
    status, (row,) = bench("--config . --tokens 2 --from_logits")
    expected = {
        "hidden_size": "256", "intermediate_size": "128", "num_experts": "16", "top_k": "2",
        "format": "fp8_block", "routing_method": "deepseek_v3", "n_group": "4", "topk_group": "2",
    }  # fmt: skip
    assert status == 0 and columns(row, expected) == expected


@pytest.mark.parametrize(
    ("name", "format", "activation"),
    [
        ("deepseekv3-quark-mxfp4", "mxfp4", "swiglu"),
        ("glm4moe-ct-fp8-channel", "fp8_channel", "swiglu"),
        ("gptoss-mxfp4", "mxfp4", "swiglu"),
        ("kimik2-ct-int4-g32", "mxint4", "swiglu"),
        ("llama4-bf16", "bf16", "swiglu"),
        ("mixtral-gptq", "int4", "swiglu"),
        ("mixtral-modelopt-fp8", "fp8_tensor", "swiglu"),
        ("nemotronh-modelopt-nvfp4", "nvfp4", "relu2"),
        ("qwen2moe-ct-int4-asym", "int4", "swiglu"),
        ("qwen3moe-ct-fp8-block", "fp8_block", "swiglu"),
        ("qwen3moe-ct-mxfp4", "mxfp4", "swiglu"),
        ("qwen3moe-ct-nvfp4", "nvfp4", "swiglu"),
    ],
)
def test_real_configs_name_their_format(samples, name, format, activation):
    config = ModelConfig(samples.path(name))
    assert (config.format()[0], config.workload().activation) == (format, activation)


@pytest.mark.parametrize("save", [str.encode, as_windows_saves_it])
def test_a_baseline_gives_ratios_and_their_means(bench, tmp_path, capsys, save):
    cells = [f"{NAME},bf16,1,2,a,100", f"{NAME},mxfp4,1,2,b,400", f"{NAME},bf16,512,8,c,900"]
    # More experts than two tokens can touch: this is not the work that was recorded.
    cells.append(f"{NAME},bf16,2,7,d,50")
    (tmp_path / "best.csv").write_bytes(save(BASELINE + "\n".join(cells)))
    flags = "--tokens 1,2,512 --format bf16,mxfp4 --baseline best.csv --baseline_tflops 3"
    assert bench(f"{SHAPE} {flags}")[0] == 0
    rows = results.load(tmp_path / "out.csv")
    scales = [3 / row["bf16_tflops"] if row["compute_bound"] else 1 for row in rows]
    recorded = [100 * scales[0], None, 900 * scales[2], 400 * scales[3], None, None]
    assert rows[2]["compute_bound"] and [row["baseline_us"] for row in rows] == pytest.approx(
        recorded
    )
    first, second = (recorded[index] / rows[index]["median_us"] for index in (0, 3))
    printed = capsys.readouterr().out
    assert re.search(rf"geometric mean +{(first * second) ** 0.5:.3f} ", printed)
    assert "3 of the 6 cells" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASELINE.replace("workload", "model"), "header lacks workload"),
        (BASELINE + "w,bf16,1,2,a,fast", "row 1 has best_peer_us 'fast'"),
        (BASELINE + "w,bf16,1,2,a,0", "must be positive"),
        (BASELINE + "w,bf16,1,2,a,5\n" * 2, "row 2 repeats"),
    ],
)
def test_a_bad_baseline_is_refused_before_timing(bench, tmp_path, capsys, text, message):
    (tmp_path / "best.csv").write_text(text)
    assert bench(f"{SHAPE} --baseline best.csv") == (2, [])
    assert message in capsys.readouterr().err


def test_saved_results_give_the_same_report(bench, tmp_path):
    bench(f"{SHAPE} --tokens 1,4 --case_tag=-a|b --markdown first.md")
    assert main(["bench", "--results", "out.csv", "--output_path", "out.json"]) == 0
    assert (
        main(["bench", "--results", "out.json", "--markdown", "again.md", "--plot", "a.svg"]) == 0
    )
    rows = results.load(tmp_path / "out.json")
    assert rows == results.load(tmp_path / "out.csv") and rows[0]["case_tag"] == "-a|b"
    table = (tmp_path / "first.md").read_text()
    assert table == (tmp_path / "again.md").read_text()
    assert f"| {NAME} bf16 -a\\|b | 4 |" in table
    assert f"{NAME} bf16 -a|b" in (tmp_path / "a.svg").read_text()


def test_tune_saves_what_bench_then_uses(bench, device, capsys):
    tune = [
        "tune",
        *SHAPE.split(),
        "--tokens",
        "1,8",
        "--device",
        str(device),
        "--output_path",
        "t.json",
    ]
    assert main(tune) == 0 and "from the file" not in capsys.readouterr().out
    assert main(tune) == 0 and capsys.readouterr().out.count("from the file") == 2
    tuned = [
        bench(f"{SHAPE} --tokens 8 --device {device} {flags}")[1][0]["autotune"]
        for flags in ("", "--autotune_cache t.json", "--autotune")
    ]
    assert tuned == ["False", "True", "True"]


def test_a_test_list_may_have_trailing_comments(bench, tmp_path):
    tags = ["plain # It's a comment.", "run#3\t#", "'a # b'", "'#'  #'"]
    lines = [f"{SHAPE} --tokens 1 --case_tag {tag}" for tag in tags]
    (tmp_path / "cases.txt").write_text("\n".join(lines))
    status, rows = bench("--testlist cases.txt")
    assert (status, [row["case_tag"] for row in rows]) == (0, ["plain", "run#3", "a # b", "#"])


def test_every_path_may_start_with_a_tilde(bench, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    config = {
        "model_type": "mixtral", "hidden_size": 128, "intermediate_size": 128,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }  # fmt: skip
    (home / "config.json").write_text(json.dumps(config))
    (home / "cases.txt").write_text("--config ~ --tokens 1 --autotune_cache ~/t.json")
    (home / "best.csv").write_text(BASELINE + "w,bf16,1,2,a,5")
    assert main(["tune", "--config=~", "--tokens=1", "--device=cpu", "--output_path=~/t.json"]) == 0
    assert bench("--testlist ~/cases.txt --baseline ~/best.csv --output_path ~/r.csv")[0] == 0
    assert bench("--results ~/r.csv --markdown ~/r.md --plot ~/r.svg")[0] == 0
    assert "tuned" in (home / "r.md").read_text() and (home / "r.svg").exists()


@pytest.fixture
def ctrl_c(monkeypatch):
    """Raises KeyboardInterrupt from a signal while the library tunes a layer of mxfp4 weights."""
    honest = mf.MoE.tune

    def tune(self, counts, **options):
        if "mxfp4" in repr(self):
            signal.setitimer(signal.ITIMER_PROF, 0.02)
            counts = range(1, 2000)
        return honest(self, counts, **options)

    monkeypatch.setattr(mf.MoE, "tune", tune)
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, previous)


def test_an_interrupted_bench_fails_and_keeps_what_it_measured(bench, tmp_path, capsys, ctrl_c):
    status, rows = bench(f"{SHAPE} --tokens 1 --format bf16,mxfp4 --autotune --markdown out.md")
    assert (status, [(row["format"], row["status"]) for row in rows]) == (130, [("bf16", "ok")])
    assert f"{NAME} bf16 tuned" in capsys.readouterr().out
    assert f"{NAME} bf16 tuned" in (tmp_path / "out.md").read_text()


def test_an_interrupted_tune_fails_and_keeps_what_it_measured(tmp_path, ctrl_c):
    flags = f"{SHAPE} --tokens 1 --format bf16,mxfp4 --device cpu".split()
    assert main(["tune", *flags, "--output_path", str(tmp_path / "t.json")]) == 130
    first, second = json.loads((tmp_path / "t.json").read_text())["layers"]
    assert len(first["results"]) == 1 and len(second["results"]) < 1999


def test_an_interrupted_fuzz_fails_and_reports_its_cases(monkeypatch, capsys):
    def outcomes(*_):
        yield 0, "reference", Outcome("bf16", [])
        raise KeyboardInterrupt

    monkeypatch.setattr("moefuse.cli._fuzz._outcomes", outcomes)
    assert main(["fuzz", "--device", "cpu"]) == 130
    assert "1 of 1 cases passed" in capsys.readouterr().out


def test_an_error_without_a_message_fails_the_case(bench, monkeypatch):
    def tune(*_, **__):
        raise MemoryError

    monkeypatch.setattr(mf.MoE, "tune", tune)
    status, (row,) = bench(f"{SHAPE} --tokens 1 --autotune")
    assert (status, row["status"], row["note"]) == (1, "failed", "MemoryError()")


def test_info_lists_back_ends_and_formats(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "reference" in printed
    assert re.search(r"mxfp4 +4\.25 +bf16, fp8_token, mxfp8, mxfp4, adaptive", printed)


def test_the_demo_checks_and_times(monkeypatch, capsys):
    monkeypatch.setitem(
        WORKLOADS, "granite-3b", replace(WORKLOADS["granite-3b"], hidden=64, intermediate=32)
    )
    assert main(["demo", "--device", "cpu"]) == 0
    assert re.search(r"off by 0\.\d+%", capsys.readouterr().out)
