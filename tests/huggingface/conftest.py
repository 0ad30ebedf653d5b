import pytest
from support.pretrained import link_model


@pytest.fixture
def serve(endpoint):
    """Loads a model from the Hub for one test."""
    loaded = []

    def load(name, yaml="", files=None):
        files = {"model-config.yaml": yaml, **(files or {})}
        loaded.append(endpoint.load(link_model(name, endpoint.folder(), files)))
        return loaded[-1]

    yield load
    for model in loaded:
        model.unload()
