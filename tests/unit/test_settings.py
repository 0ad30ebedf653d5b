import runpy
from pathlib import Path

import pytest

from sageserve.config.misspellings import misspellings
from sageserve.config.model import resolve
from sageserve.config.settings import MIB, Settings, variables
from sageserve.config.validators import MAX_INT
from sageserve.errors import ModelError, SettingError
from sageserve.server.gateway.routes import execution_parameters


def config(environ=None, block=None, file=None, gpus=0):
    return resolve(Settings.read(environ or {}), block or {}, file, cores=8, gpus=gpus)


@pytest.fixture
def yaml(tmp_path):
    def write(content):
        file = tmp_path / "model-config.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    return write


def test_the_settings_page_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts/write_settings_doc.py")
    assert script["PAGE"].read_text() == script["render"]()


def test_empty_means_unset():
    assert Settings.read({v.name: " " for v in variables().values()}) == Settings()


@pytest.mark.parametrize(("multi_model", "mode"), [(False, "concat"), (True, "loop")])
def test_a_backend_gets_the_batch_mode_that_wins(yaml, multi_model, mode):
    environ = {"SAGESERVE_BATCH_MODE": "concat", "SAGEMAKER_MULTI_MODEL": str(multi_model)}
    resolved = config(environ, file=yaml("batchMode: loop"))
    assert Settings.read(environ).for_model(resolved.file).batch_mode == resolved.batch_mode == mode


def test_a_models_settings_hold_no_secret():
    assert Settings(hf_token="a", vmargs=("-Dkey=b",)).for_model({}) == Settings(batch_mode="loop")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SAGEMAKER_TS_BATCH_SIZE", "0"),
        ("SAGEMAKER_TS_MAX_BATCH_DELAY", "1.5"),
        ("SAGEMAKER_BIND_TO_PORT", "70000"),
        ("SAGEMAKER_SAFE_PORT_RANGE", "9-1"),
        ("SAGEMAKER_MULTI_MODEL", "maybe"),
        ("SAGEMAKER_CONTAINER_LOG_LEVEL", "loud"),
        ("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "a/b\r\nc: d"),
        ("SAGEMAKER_MODEL_SERVER_VMARGS", "'open"),
        ("SAGESERVE_BATCH_MODE", "fast"),
        ("TS_MAX_REQUEST_SIZE", "3000000000"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(SettingError) as error:
        Settings.read({name: value})
    assert str(error.value).startswith(f"{name} is {value!r}, but it must be ")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("SAGESERVE_QUEUE_TIMOUT", "SAGESERVE_QUEUE_TIMEOUT"),
        ("SAGESERVE_LOG_LEVEL", "SAGEMAKER_CONTAINER_LOG_LEVEL"),
        ("SAGESERVE_BATCH_SIZE", "SAGEMAKER_TS_BATCH_SIZE"),
        ("SAGESERVE_WORKERS", "SAGEMAKER_TS_MIN_WORKERS or SAGEMAKER_TS_MAX_WORKERS"),
        ("SAGEMAKER_TS_JOB_QUEUE_SIZE", "TS_JOB_QUEUE_SIZE"),
        ("SAGESERVER_ENGINE", "SAGESERVE_ENGINE"),
        ("SAGEMAKER_MODEL_SERVER_WORKER", "SAGEMAKER_MODEL_SERVER_WORKERS"),
        ("TS_MAX_REQEST_SIZE", "TS_MAX_REQUEST_SIZE"),
        ("HF_MODEL_REVISON", "HF_MODEL_REVISION"),
        ("hf_task", "HF_TASK"),
    ],
)
def test_a_misspelt_variable_names_the_right_one(name, meant):
    (warning,) = misspellings({name: "1"})
    assert warning == f"{name} is not one of sageserve's settings. Did you mean {meant}?"


@pytest.mark.parametrize("name", ["SAGESERVE_COLOUR", "SAGESERVE_MAX", "SAGESERVE_TS"])
def test_nothing_unrelated_is_suggested(name):
    (warning,) = misspellings({name: "1"})
    assert warning.endswith("`sageserve config` lists them.")


def test_other_programs_variables_get_no_warning():
    names = """
        SAGESERVE_HOST SAGEMAKER_REGION SAGEMAKER_SERVING_MODULE SAGEMAKER_ENV SAGEMAKER_MODEL_DIR
        SAGEMAKER_REQUIREMENTS SAGEMAKER_ENABLE_CLOUDWATCH_METRICS SAGEMAKER_MULTI_CONTAINER
        HF_HOME HF_MODEL_DIR HF_TOKEN_PATH HF_HUB_OFFLINE HF_MODEL_QUANTIZE
        TS_METRICS_MODE TS_DISABLE_TOKEN_AUTHORIZATION TS_ENABLE_METRICS_API PATH
    """
    assert not list(misspellings(dict.fromkeys(names.split(), "1")))


@pytest.mark.parametrize(("mb", "limit"), [("6", 25 * MIB), ("100", 100 * MIB), ("0", MAX_INT)])
def test_the_payload_setting_only_raises_the_limits(mb, limit):
    settings = Settings.read({"SAGEMAKER_MAX_PAYLOAD_IN_MB": mb})
    assert settings.max_request_size == settings.max_response_size == limit


def test_the_order_of_sources(yaml):
    environ = {
        "SAGEMAKER_TS_RESPONSE_TIMEOUT": "1",
        "TS_DEFAULT_RESPONSE_TIMEOUT": "3",
        "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "4",
        "SAGEMAKER_MODEL_SERVER_TIMEOUT": "5",
        "MMS_DEFAULT_RESPONSE_TIMEOUT": "7",
    }
    block, file = {"responseTimeout": 2}, yaml("responseTimeout: 6")
    assert len(config(environ, block, file).warnings) == 6
    multi = config({**environ, "SAGEMAKER_MULTI_MODEL": "true"}, block, file)
    assert (multi.response_timeout, multi.warnings) == (6, ())
    for seconds in range(1, 7):
        assert config(environ, block, file).response_timeout == seconds
        environ = {name: value for name, value in environ.items() if value != str(seconds)}
        block = block if seconds < 2 else {}
    assert config(environ).response_timeout == 7
    assert config().response_timeout == 120


def test_multi_model_servers_variables_apply_unless_another_source_does():
    environ = {
        "MMS_DEFAULT_WORKERS_PER_MODEL": "3",
        "MMS_JOB_QUEUE_SIZE": "4",
        "MMS_MAX_REQUEST_SIZE": "2000000000",
        "MMS_MAX_RESPONSE_SIZE": "5",
    }

    def in_force(environ):
        model, settings = config(environ), Settings.read(environ)
        sizes = settings.max_request_size, settings.max_response_size
        return model.min_workers, model.queue_size, *sizes, len(model.warnings)

    assert in_force(environ) == (3, 4, 2_000_000_000, 5, 0)
    stronger = {name.replace("MMS_", "TS_"): "1" for name in environ}
    assert in_force(environ | stronger) == (1, 1, 1, 1, 4)
    (warning,) = misspellings(environ | {"MMS_NETTY_CLIENT_THREADS": "1"})
    assert warning.startswith("MMS_NETTY_CLIENT_THREADS has no effect.")


@pytest.mark.parametrize(
    ("environ", "gpus", "least", "most", "warnings"),
    [
        ({}, 0, 8, 8, 0),
        ({}, 4, 4, 4, 0),
        ({"SAGEMAKER_TS_BATCH_SIZE": "4"}, 4, 1, 1, 0),
        ({"SAGEMAKER_MULTI_MODEL": "true"}, 4, 1, 1, 0),
        ({"SAGEMAKER_TS_BATCH_SIZE": "4", "SAGEMAKER_MODEL_SERVER_WORKERS": "3"}, 0, 3, 3, 0),
        ({"SAGEMAKER_TS_MAX_WORKERS": "4"}, 0, 1, 4, 0),
        ({"SAGEMAKER_TS_MIN_WORKERS": "4", "SAGEMAKER_TS_MAX_WORKERS": "2"}, 0, 4, 4, 1),
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "4", "SAGEMAKER_TS_MAX_WORKERS": "2"}, 0, 2, 2, 1),
    ],
)
def test_worker_counts(environ, gpus, least, most, warnings):
    result = config(environ, gpus=gpus)
    assert (result.min_workers, result.max_workers, len(result.warnings)) == (least, most, warnings)


def test_the_cores_are_divided_unless_the_user_has_chosen():
    threads = [config({"SAGEMAKER_TS_MAX_WORKERS": str(most)}).threads for most in (1, 3, 20)]
    assert threads == [8, 2, 1]
    assert config({"MKL_NUM_THREADS": "3"}).threads is None


@pytest.mark.parametrize(
    ("content", "cards"),
    [
        ("", (0, 1, 2)),
        ("deviceIds: [2, 0]", (2, 0)),
        ("deviceIds: [1, 3]", (0, 1, 2)),
        ("deviceType: cpu", ()),
    ],
)
def test_the_cards_that_a_model_may_use(yaml, content, cards):
    assert config(file=yaml(content), gpus=3).gpu_ids == cards


def test_device_ids_that_the_machine_lacks_get_a_warning(yaml):
    (warning,) = config(file=yaml("deviceIds: [1, 3]"), gpus=3).warnings
    assert "deviceIds ([1, 3]) has no effect, because the ids here are [0, 1, 2]" in warning
    assert config(file=yaml("deviceIds: [1, 2]"), gpus=3).warnings == ()


@pytest.mark.parametrize(
    ("variable", "block", "content", "concurrency", "workers"),
    [
        ("", {}, "", 64, 1),
        ("8", {}, "workerConcurrency: 1", 8, 1),
        ("1", {}, "workerConcurrency: 8", 1, 4),
        ("", {}, "workerConcurrency: '1'", 1, 4),
        ("", {"workerConcurrency": 1}, "", 1, 4),
    ],
)
def test_a_language_models_workers_follow_the_concurrency_in_force(
    yaml, variable, block, content, concurrency, workers
):
    settings = Settings.read({"SAGESERVE_WORKER_CONCURRENCY": variable}).for_language_model()
    result = resolve(settings, block, yaml(content), cores=4, gpus=0, shares_steps=True)
    assert (result.worker_concurrency, result.min_workers) == (concurrency, workers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_in_any_usual_spelling(yaml, encoding):
    result = config(file=yaml("# é\r\nbatchSize: '4'\r\nbatchMode: Concat\r\n".encode(encoding)))
    assert (result.batch_size, result.batch_mode) == (4, "concat")


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        ("batchSize: many", SettingError, "batchSize in model-config.yaml is 'many'"),
        ("minWorkers: true", SettingError, "minWorkers in model-config.yaml is True"),
        ("batchSize:4", SettingError, "with the space"),
        ("batchSize: 20000", SettingError, "times the workers"),
        ("deviceIds: 1", SettingError, "deviceIds"),
        ("csvColumns: a, b", SettingError, "must be a list of different names"),
        ("csvColumns: [Age, age]", SettingError, "must be a list of different names"),
        ("csvColumns: [a, no]", SettingError, "Quote a name"),
        ("a: [", SettingError, "not valid YAML"),
        ("parallelType: tp", ModelError, "parallelType"),
    ],
)
def test_a_bad_yaml_file_is_named(yaml, content, error, words):
    with pytest.raises(error, match=words):
        config(file=yaml(content))


def test_a_maximum_that_torchserve_would_never_reach_is_lowered():
    resolved = config(block={"batchSize": 2000, "minWorkers": 1, "maxWorkers": 1000})
    assert (resolved.min_workers, resolved.max_workers) == (1, 8)
    assert "maxWorkers in models= (1000) is lowered to 8" in resolved.warnings[0]


def test_a_yaml_key_that_is_nearly_ours_gets_a_warning(yaml):
    (warning,) = config(file=yaml("batch_size: 4\nhandler: {}")).warnings
    assert warning.endswith("Did you mean batchSize?")


@pytest.mark.parametrize(
    ("environ", "concurrency", "payload"),
    [
        ({}, 8, 6),
        ({"SAGEMAKER_TS_BATCH_SIZE": "64"}, 16, 6),
        ({"SAGEMAKER_MAX_PAYLOAD_IN_MB": "40"}, 2, 40),
        ({"SAGEMAKER_MAX_PAYLOAD_IN_MB": "0"}, 8, 0),
        ({"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "50"}, 50, 2),
        ({"TS_MAX_REQUEST_SIZE": str(3 * MIB)}, 8, 3),
    ],
)
def test_execution_parameters(environ, concurrency, payload):
    parameters = execution_parameters(Settings.read(environ), config(environ))
    assert parameters == {"MaxConcurrentTransforms": concurrency, "MaxPayloadInMB": payload}
