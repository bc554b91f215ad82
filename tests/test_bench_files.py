"""The benchmark's CSV and JSON files: as releases wrote them, and as spreadsheets save them."""

import csv
import io
import json
import re
import stat
from pathlib import Path

import pytest

from moefuse.bench import _results as results
from moefuse.bench._compare import Baseline
from moefuse.bench._workloads import SUITE_TOKENS, SUITE_WORKLOADS, USUAL_FORMATS, usual_act_format
from moefuse.cli import main

RELEASED = Path(__file__).parent / "released/dfcf7bc"
BEST = Path(__file__).parents[1] / "benchmarks/best.csv"
HEADER = "workload;format;tokens;active_experts;best_peer;best_peer_us\n"


def table_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def recorded_us(baseline, workload, format, tokens, **columns):
    row = results.new_row(
        workload=workload, format=format, act_format=usual_act_format(format), num_tokens=tokens,
        active_experts=baseline.active_experts(workload, format, tokens), median_us=1.0,
        distribution="uniform", **columns,
    )  # fmt: skip
    baseline.annotate(row)
    return row["baseline_us"]


def suite_times(path, **columns):
    baseline = Baseline(path, 706)
    return {
        (name, format, tokens): recorded_us(baseline, name, format, tokens, **columns)
        for name in SUITE_WORKLOADS
        for format in USUAL_FORMATS[name]
        for tokens in SUITE_TOKENS
    }


def test_the_recorded_times_cover_the_suite_and_scale_with_the_card():
    stored = {(row[0], row[1], int(row[2])): float(row[5]) for row in table_of(BEST)[1:]}
    assert suite_times(BEST, compute_bound=False, bf16_tflops=353) == stored
    doubled = {cell: 2 * time for cell, time in stored.items()}
    assert suite_times(BEST, compute_bound=True, bf16_tflops=353) == doubled


def test_released_results_open_whole(tmp_path, capsys):
    assert results.load(RELEASED / "results.json") == json.loads(
        (RELEASED / "results.json").read_text()
    )
    for name in ("results.csv", "results.json"):
        copy = tmp_path / name
        assert main(["bench", "--results", str(RELEASED / name), "--output_path", str(copy)]) == 0
        assert copy.read_bytes() == (RELEASED / name).read_bytes()
        assert capsys.readouterr().out.count("H256-I128-E8-k2") == 4


@pytest.mark.parametrize("name", ["blocks.csv", "extras.csv"])
def test_results_of_the_later_schemas_open_whole(tmp_path, name):
    released, copy = RELEASED.with_name("0.2.0") / name, tmp_path / name
    assert main(["bench", "--results", str(released), "--output_path", str(copy)]) == 0
    assert copy.read_bytes() == released.read_bytes()


def joined(table, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(table)
    return text.getvalue()


def numbers_as(table, spell):
    return [[spell(x) if re.fullmatch(r"\d+(\.\d+)?", x) else x for x in row] for row in table]


def grouped(text):
    whole, mark, fraction = text.partition(".")
    return f"{int(whole):,}{mark}{fraction}"


SWAP = str.maketrans(".,", ",.")
SAVERS = {
    "semicolons": lambda t: joined(t, delimiter=";"),
    "tabs": lambda t: joined(t, delimiter="\t"),
    "all quoted": lambda t: "\ufeff" + joined(t, quoting=csv.QUOTE_ALL),
    "capitals": lambda t: joined([[name.replace("_", " ").title() for name in t[0]], *t[1:]]),
    "title and sep line": lambda t: "sep=;\nTimes, H100;;\n;;\n" + joined(t, delimiter=";"),
    "empty columns": lambda t: joined([["", *row, "", ""] for row in t]),
    "spaces": lambda t: joined(t).replace(",", ", "),
    "decimal commas": lambda t: joined(numbers_as(t, lambda x: x.translate(SWAP))),
    "thousands": lambda t: joined(numbers_as(t, grouped)),
    "german": lambda t: joined(numbers_as(t, lambda x: grouped(x).translate(SWAP)), delimiter=";"),
    "whole numbers": lambda t: joined(numbers_as(t, lambda x: x if "." in x else x + ".00")),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize(
    ("clean", "read"), [(BEST, suite_times), (RELEASED / "results.csv", results.load)]
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(tmp_path, save, clean, read):
    (path := tmp_path / "saved.csv").write_bytes(save(table_of(clean)).encode())
    assert read(path) == read(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "w;bf16;1;2;a;2,330", "'2,330', which may mean 2330.0 or 2.33"),
        (HEADER + "w;bf16;1;2;a;2.330", "'2.330', which may mean 2.33 or 2330.0"),
        (HEADER + "w;bf16;1;2.5;a;30,3", "row 1 has best_peer_us '30,3'"),
        (HEADER + "w;bf16;1,5;2;a;3", "row 1 has tokens '1,5'"),
        (HEADER + "w;bf16;1;2;a", "row 1 has 5 fields"),
        (HEADER + "w;bf16;1;2;a;30;3", "row 1 has 7 fields"),
        ("Tokens;" + HEADER, "repeats tokens"),
        pytest.param(HEADER + "w" * 10**6, "is not valid CSV", id="a huge field"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, message):
    (path := tmp_path / "best.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"best\.csv.*{message}"):
        Baseline(path, 706)


def test_between_commas_a_point_is_a_decimal_point(tmp_path):
    (path := tmp_path / "best.csv").write_text((HEADER + "w;bf16;1;2;a;2.330").replace(";", ","))
    assert recorded_us(Baseline(path, 706), "w", "bf16", 1) == 2.33


@pytest.mark.parametrize("flag", ["--baseline", "--results", "--testlist"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_decoding_error_names_the_file(tmp_path, capsys, flag, encoding):
    (path := tmp_path / "saved.csv").write_text("30 µs", encoding=encoding)
    assert main(["bench", flag, str(path)]) == 2
    assert f"{path} is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["r.csv", "r.json"])
@pytest.mark.parametrize(
    "edit", [{"median_us": None}, {"tflops": "fast"}, {"status": "OK!"}, {"backend": "moefuse."}]
)
def test_a_result_that_cannot_be_reported_is_refused_by_column(tmp_path, name, edit):
    rows = results.load(RELEASED / "results.csv")
    rows[1] |= edit
    results.save(rows, tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: row 2 has {next(iter(edit))} "):
        results.load(tmp_path / name)


@pytest.mark.parametrize("tag", ["a\rb", "\r=1", "a\r\nb\n", ' a;"b", ', "'a", "1,5", "\t@"])
def test_text_comes_back_as_it_was(tmp_path, tag):
    rows = [row | {"case_tag": tag} for row in results.load(RELEASED / "results.csv")]
    results.save(rows, path := tmp_path / "r.csv")
    assert results.load(path) == rows
    with path.open(newline="") as file:
        assert [len(record) for record in csv.reader(file)] == [len(results.COLUMNS)] * 5


@pytest.mark.parametrize("name", ["r.csv", "r.json"])
def test_saving_keeps_links_and_the_mode(tmp_path, name):
    rows, link, target = results.load(RELEASED / "results.csv"), tmp_path / name, tmp_path / "kept"
    link.symlink_to(target.name)
    target.touch()
    target.chmod(0o660)
    results.save(rows, link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o660
    assert results.load(link) == rows and len(list(tmp_path.iterdir())) == 2
