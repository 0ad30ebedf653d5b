import random
from pathlib import Path

import pytest

from sageserve.config import properties
from sageserve.config.model import resolve_for
from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig
from sageserve.errors import SettingError
from sageserve.server.engines.torchserve.config import EngineConfig, Paths


def read(tmp_path, content, **environ):
    (tmp_path / "c").write_bytes(content.encode() if isinstance(content, str) else content)
    return UserConfig.read({"TS_CONFIG_FILE": str(tmp_path / "c"), **environ})


def test_any_text_survives_a_properties_file():
    chance = random.Random(0)

    def text():
        return "".join(chance.choices("a u=:#!\\\n\r\t\f\0é\ufeff😀", k=chance.randrange(8)))

    for _ in range(2000):
        entries = {text(): text() for _ in range(3)}
        written = properties.dumps(entries)
        assert written.isascii()
        assert properties.loads(written) == entries


def test_javas_spellings():
    text = "# note \\\n a = 1\r\nb:2\rc 3\nd=x\\\n   y\\\\\ne\n!f=1\ng\\ h=\\u00e9\\t\na=last"
    wanted = {"a": "last", "b": "2", "c": "3", "d": "xy\\", "e": "", "g h": "é\t"}
    assert properties.loads(text) == wanted


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16"])
def test_a_file_from_any_editor(tmp_path, encoding):
    user = read(tmp_path, "job_queue_size = 5 \r\n".encode(encoding))
    assert user.properties == {"job_queue_size": "5"}


def test_only_torchserves_variables_are_taken(tmp_path):
    user = read(tmp_path, "async_logging=false", TS_ASYNC_LOGGING="true", TS_AUTHKEY="secret")
    assert user.properties == {"async_logging": "true"}


def test_the_default_version_of_a_model_is_chosen(tmp_path):
    user = read(tmp_path, "models={m: {'1': {batchSize: 1}, '2': {defaultVersion: true}}}")
    assert user.model_block("m") == {"defaultVersion": True}
    assert user.model_block("other", is_only_model=True) == user.model_block("m")
    assert user.model_block("other") == {}


def test_a_snapshot_counts_as_a_models_block(tmp_path):
    entry = '{"batchSize": 4, "maxBatchDelay": 5000, "responseTimeout": 30, "minWorkers": 0}'
    user = read(
        tmp_path, f'model_snapshot={{"modelCount": 1, "models": {{"a": {{"1": {entry}}}}}}}'
    )
    config = resolve_for(Settings(), user, 3, 0, "model", None)
    assert (config.batch_size, config.max_batch_delay, config.response_timeout) == (4, 5000, 30)
    assert (config.min_workers, config.sources["batch_size"]) == (3, "batchSize in model_snapshot=")
    assert not list(EngineConfig(Paths(Path("/run")), user, config).warnings())


@pytest.mark.parametrize(
    ("content", "words"),
    [("a=\\u12", "hexadecimal"), ("a=$$UNSET$$", "UNSET is not set"), ("models={\n}", "backslash")],
)
def test_a_bad_file_is_named(tmp_path, content, words):
    with pytest.raises(SettingError, match=words):
        read(tmp_path, content)


def test_the_keys_that_we_own_win(tmp_path):
    user = read(tmp_path, "inference_address=http://0.0.0.0:1\ndebug=true\nnetty_client_threads=4")
    config = EngineConfig(Paths(Path("/run")), user, None)
    written = properties.loads(config.render())
    assert written["inference_address"] == "unix:/run/inference.sock"
    assert (written["netty_client_threads"], "debug" in written) == ("4", False)
    assert next(config.warnings()).endswith("overruled: inference_address, debug.")
