import pytest
from support.models import write_model


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def sample(tmp_path):
    file = tmp_path / "sample.json"
    file.write_text("[[1, 2, 3, 4]]")
    return file
