import functools

import pytest


@pytest.fixture(scope="session", autouse=True)
def operators_are_listed_once():
    """torch parses the source of every ONNX operator again for each export, which takes seconds."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        listed = functools.cache(onnxscript_apis.get_torchlib_ops)
        patch.setattr(onnxscript_apis, "get_torchlib_ops", listed)
        yield
