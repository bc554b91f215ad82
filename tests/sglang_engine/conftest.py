import pytest

from sglang_engine.models import for_sglang, write_model


@pytest.fixture
def model(tmp_path_factory):
    """Gives a checkpoint to change or save, and the values that it should compute."""
    return lambda name: for_sglang(write_model(name, tmp_path_factory.getbasetemp()))
