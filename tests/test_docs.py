"""The examples and tables of the README and the docs are true."""

import inspect
import re
from pathlib import Path

import pytest

import moefuse as mf
from layers import FORMATS
from moefuse._plain import ACT_FORMATS
from moefuse._quantized import CODE_BITS, weight_format
from moefuse.checkpoints._families import FAMILIES
from moefuse.cli import main

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\(([^):]+)\)")


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def blocks(page, language):
    found = re.findall(f"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.mark.parametrize("page", ["api", "formats", "lora", "migration", "routing"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    page = f"docs/{page}.md"
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


@pytest.mark.parametrize(
    "page", ["README.md", "docs/checkpoints.md", "docs/integrations.md", "docs/saving.md"]
)
def test_the_model_examples_run(page, samples, tmp_path, monkeypatch):
    """On one rank, with a tiny model of the same family in a folder that has the hub's name."""
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    folder = tmp_path / "ibm-granite/granite-3.1-1b-a400m-instruct"
    samples.draft("granitemoe-bf16").save(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(32)}, unk_token="3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    for command in re.findall(r"^(?:\$ )?moefuse (quantize .*)", read(page), re.MULTILINE):
        assert main(command.split()) == 0
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    launch = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


def section(page, link):
    """The text under the heading that a link names, or the file's. None if there is no such."""
    name, _, anchor = link.partition("#")
    path = (ROOT / page).parent / name if name else ROOT / page
    if not path.exists():
        return None
    text = read(path) if path.suffix == ".md" else ""
    if not anchor:
        return text
    parts = re.split(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", text), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in parts[1::2]]
    return parts[2 + 2 * anchors.index(anchor)] if anchor in anchors else None


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("docs/*.md"), ROOT / "README.md", ROOT / "benchmarks/README.md"]
    links = [(page, link) for page in pages for link in LINK.findall(read(page))]
    assert links and not [each for each in links if section(*each) is None]


def test_the_readmes_figures_are_those_of_the_sections_that_it_cites():
    for claim in section("README.md", "#speed").split("\n- "):
        source = section("README.md", LINK.search(claim)[1])
        figures, measured = (re.findall(r"\b\d+(?:\.\d+)?", each) for each in (claim, source))
        assert figures and set(figures) <= set(measured), claim


def test_the_support_table_is_the_librarys():
    formats = {weight_format(name) for name in CODE_BITS}
    assert formats == {each.split("/")[0] for each in FORMATS}, "the tests leave out a format"
    for format in formats:
        paired = (each for each in [*ACT_FORMATS, "adaptive"] if mf.is_supported(format, each))
        cells = ", ".join(f"`{each}`" for each in paired)
        assert f"\n| `{format}` | {cells} |\n" in read("docs/api.md")


def test_the_table_of_families_is_the_librarys():
    table = read("docs/checkpoints.md").partition("## Families\n\n")[2].partition("\n\n")[0]
    listed = []
    for line in table.splitlines()[2:]:
        names, _, routing, shared, parts, keys = map(str.strip, line.split("|")[1:-1])
        names, routing, keys = (re.findall(r"`(\w+)`", cell) for cell in (names, routing, keys))
        listed += names
        for family in map(FAMILIES.get, names):
            also = ["renormalize"] * (family.method == "softmax") + ["hash"] * bool(
                family.hash_table
            )
            assert routing == [family.method, *also] and keys == list(family.required), line
            said = [shared.startswith(("Yes", "With")), "gate" in shared]
            said += [word in parts.lower() for word in ("latent", "norms", "scale")]
            has = (
                family.shared,
                family.shared_gate,
                family.latent,
                family.norms,
                family.expert_scale,
            )
            assert said == list(map(bool, has)), line
    assert sorted(listed) == sorted(FAMILIES)


def test_every_argument_and_member_of_the_layer_is_described():
    members = [name for name in vars(mf.MoE) if not name.startswith("_")]
    for name in [*inspect.signature(mf.MoE).parameters, *members]:
        assert re.search(rf"[`.]{name}[`(]", read("docs/api.md")), name


def test_the_cpp_examples_are_from_the_program_that_make_test_runs():
    for language, source in [("cpp", "main.cpp"), ("cmake", "CMakeLists.txt")]:
        for block in blocks("docs/cpp.md", language):
            assert " ".join(block.split()) in " ".join(read(f"examples/cpp/{source}").split())
