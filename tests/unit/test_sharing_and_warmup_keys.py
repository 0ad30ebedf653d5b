"""`shareModel` and `warmupRequests` in model-config.yaml."""

import pytest

from sageserve.config.model import resolve
from sageserve.config.settings import Settings
from sageserve.errors import SettingError


@pytest.fixture
def config(tmp_path):
    def read(yaml, block=None, gpus=0, **environ):
        (file := tmp_path / "model-config.yaml").write_text(yaml)
        return resolve(Settings.read(environ), block or {}, file, cores=8, gpus=gpus)

    return read


@pytest.mark.parametrize(
    ("value", "requests"),
    [
        ("", []),
        ("a.json", [("a.json", "application/json", None)]),
        (
            "[a.PNG, b/c.npy]",
            [("a.PNG", "image/png", None), ("b/c.npy", "application/x-npy", None)],
        ),
        ("[{file: a.csv, accept: a/b}]", [("a.csv", "text/csv", "a/b")]),
        ("[{file: a.csv, contentType: 'a/b; c=d'}]", [("a.csv", "a/b; c=d", None)]),
    ],
)
def test_warm_up_requests(config, value, requests):
    assert list(config(f"warmupRequests: {value}").warmup) == requests


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("true", "names no file"),
        ("[[a.json]]", "names no file"),
        ("[a.json, null]", "names no file"),
        ("[{contentType: a/b}]", "names no file"),
        ("[/etc/a.json]", "inside the model's folder"),
        ("[../a.json]", "inside the model's folder"),
        ("[sample]", "does not tell its media type"),
        ("[{file: a, content_type: a/b}]", "Did you mean contentType?"),
        ("[{file: a, contentType: json}]", "must be a media type"),
        ('[{file: a.json, accept: "a/b\\nc: d"}]', "must be a media type"),
    ],
)
def test_a_bad_entry_is_refused(config, value, complaint):
    with pytest.raises(SettingError, match=r"warmupRequests in model-config\.yaml") as error:
        config(f"warmupRequests: {value}")
    assert complaint in str(error.value)


@pytest.mark.parametrize(
    ("typo", "key"),
    [
        ("warmup_requests", "warmupRequests"),
        ("warmupRequest", "warmupRequests"),
        ("share_model", "shareModel"),
    ],
)
def test_a_misspelt_key_gets_a_warning(config, typo, key):
    (warning,) = config(f"{typo}: 1").warnings
    assert warning.endswith(f"Did you mean {key}?")


def test_sharing_follows_the_usual_order_of_sources(config):
    assert config("").share_model is None
    assert config("shareModel: yes").share_model is True
    assert config("shareModel: true", {"shareModel": False}).share_model is False
    assert config("shareModel: true", SAGESERVE_SHARE_MODEL="false").share_model is False
    with pytest.raises(SettingError, match="'often', but it must be true or false"):
        config("shareModel: often")


def test_what_cannot_apply_gets_a_warning(config):
    assert (config("", gpus=1).share_model, config("", gpus=1).warnings) == (False, ())
    assert config("shareModel: true\ndeviceType: cpu", gpus=1).share_model is True
    on_a_card = config("shareModel: true", gpus=1)
    assert (on_a_card.share_model, "has a GPU" in on_a_card.warnings[0]) == (False, True)
    stock = config("shareModel: true\nwarmupRequests: a.json", SAGESERVE_STOCK_WORKER="true")
    assert [warning.split()[0] for warning in stock.warnings] == ["warmupRequests", "shareModel"]
