"""An engine whose list of plugins leaves moefuse out must not start as if moefuse were on."""

import subprocess
import sys
from pathlib import Path

import pytest

SITE = Path(__file__).parents[1] / "python"


@pytest.mark.parametrize(
    ("engine", "switch", "listed", "stops"),
    [
        ("sglang", "1", "other", True),
        ("sglang", "1", "other, moefuse", False),
        ("sglang", "1", "", False),
        ("sglang", "0", "other", False),
        ("vllm", "true", "other", True),
        ("vllm", "1", "other,moefuse", False),
        ("vllm", "1", "other, moefuse", True),
        ("vllm", "1", "", True),
        ("vllm", "", "other", False),
    ],
)
def test_only_the_import_of_that_engine_stops(tmp_path, engine, switch, listed, stops):
    (tmp_path / f"{engine}.py").touch()
    code = f"import site; site.addsitedir({str(SITE)!r}); import json; print(1); import {engine}"
    variables = {f"MOEFUSE_{engine.upper()}": switch, f"{engine.upper()}_PLUGINS": listed}
    result = subprocess.run(
        [sys.executable, "-Sc", code], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert (result.stdout, result.returncode) == ("1\n", stops)
    assert ("add moefuse to that list" in result.stderr) == stops
