"""Every environment variable that sageserve reads, declared once.

`scripts/write_settings_doc.py` writes `docs/reference/settings.md` from these declarations.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from sageserve.config.model_yaml import BASE_KEY, BASE_REVISION_KEY
from sageserve.config.validators import (
    ARGUMENTS,
    BATCH_MODE,
    BYTES,
    CONCURRENCY,
    COUNT,
    FLAG,
    LOG_FORMAT,
    LOG_LEVEL,
    MAX_INT,
    MEDIA_TYPE,
    MILLISECONDS,
    MODULES,
    PATH,
    PORT,
    PORT_RANGE,
    SECONDS,
    SECRET,
    TEXT,
    WEIGHT_DTYPE,
    Validator,
    csv_columns,
    one_of,
    whole,
)
from sageserve.errors import SettingError, needs_direct_engine

MIB = 2**20
# The handler service of sagemaker-pytorch-inference, which does what we do anyway.
BUILT_IN_SERVICE = "sagemaker_pytorch_serving_container.handler_service"
# The fields that limit a body's size, each with the field that applies when it is unset.
SIZE_LIMITS = {
    "max_request_size": "mms_max_request_size",
    "max_response_size": "mms_max_response_size",
}
# Variables that AWS's containers read and sageserve does not, each with the reason.
IGNORED = {
    "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": "Elastic Inference is not supported",
    "SM_TELEMETRY_LOG_REV_2022_12": "no telemetry is kept",
    "LOG_LOCATION": "logs go to standard output",
    "METRICS_LOCATION": "metrics are at /metrics",
}
LANGUAGE_MODEL = "a language model"  # The source of an engine that the model has chosen.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Variable:
    """The declaration of one environment variable."""

    name: str
    validator: Validator
    help: str = ""
    shown_default: str | None = None  # The docs show this in place of the field's default.
    alias_of: str | None = None  # This names the main variable that sets the same thing.


def _var(name: str, validator: Validator, default: Any, help: str, shown: str | None = None) -> Any:
    """Declare a field of `Settings`, and the variable that sets it."""
    return _field(Variable(name, validator, help, shown), default)


def _alias(name: str, validator: Validator, main: str) -> Any:
    """Declare a variable that sets the same thing as `main`. Its field is `None` if it is unset."""
    return _field(Variable(name, validator, alias_of=main), None)


def _field(variable: Variable, default: Any) -> Any:
    is_secret = variable.validator is SECRET
    return field(default=default, repr=not is_secret, metadata={"variable": variable})


# fmt: off
@dataclass(frozen=True)
class Settings:
    """The environment's values. `None` means unset: `config.model` then asks other sources."""

    engine: str = _var(
        "SAGESERVE_ENGINE", one_of("torchserve", "direct"), "torchserve",
        "The [engine](engines.md): `torchserve`, or `direct`, which needs no Java.",
        "`torchserve`, unless a feature needs `direct`")
    stock_worker: bool = _var(
        "SAGESERVE_STOCK_WORKER", FLAG, False,
        "Run archives on TorchServe's own worker, and forward requests to its JVM.")
    base_dir: Path = _var(
        "SAGEMAKER_BASE_DIR", PATH, Path("/opt/ml"),
        "Holds `model/`, or `models/` on a multi-model endpoint.")
    model_dir: Path | None = _var(
        "SAGESERVE_MODEL_DIR", PATH, None,
        "The folder to use in place of that `model/` or `models/`.")
    program: str | None = _var(
        "SAGEMAKER_PROGRAM", TEXT, None, "The inference script.", "`inference.py`")
    submit_directory: str | None = _var(
        "SAGEMAKER_SUBMIT_DIRECTORY", TEXT, None,
        "The last place to look for the script: a folder, a `file://` path or an `s3://` tarball.")
    handler: str | None = _var(
        "SAGEMAKER_HANDLER", TEXT, None,
        "A custom handler service, as a module name or a file path.")
    multi_model: bool = _var("SAGEMAKER_MULTI_MODEL", FLAG, False, "Serve the multi-model routes.")
    install_requirements: bool = _var(
        "SAGESERVE_INSTALL_REQUIREMENTS", FLAG, True, "Install a model's `requirements.txt`.")
    repository_arn: str | None = _var(
        "CA_REPOSITORY_ARN", TEXT, None, "The CodeArtifact repository to install from.")
    preload: tuple[str, ...] = _var(
        "SAGESERVE_PRELOAD", MODULES, (),
        "Modules, between commas, to import once for all workers.")
    share_model: bool | None = _var(
        "SAGESERVE_SHARE_MODEL", FLAG, None,
        "Load the model once, and fork workers that share its weights.",
        "`true` with no script, no GPU and several workers")

    # Scripts read HF_ variables too, so these are plain text until a Hugging Face model uses them.
    toolkit: str | None = _var(
        "SAGESERVE_TOOLKIT", one_of("pytorch", "huggingface"), None,
        "Whose default hooks apply: `pytorch` or `huggingface`.", "by the model's files")
    hf_task: str | None = _var(
        "HF_TASK", TEXT, None, "The model's task.", "by its `config.json`")
    hf_model_id: str | None = _var(
        "HF_MODEL_ID", TEXT, None, "A model on the Hub, or a folder's full path.")
    hf_revision: str | None = _var(
        "HF_MODEL_REVISION", TEXT, None, "That model's branch, tag or commit.", "`main`")
    hf_token: str | None = _var(
        "HF_TOKEN", SECRET, None, "The token for a private model. It is never logged.")
    hf_api_token: str | None = _alias("HF_API_TOKEN", SECRET, "HF_TOKEN")
    hf_trust_remote_code: str | None = _var(
        "HF_TRUST_REMOTE_CODE", TEXT, None,
        "Run the code that a model brings.", "`false`")
    allow_urls: bool = _var(
        "SAGESERVE_ALLOW_URLS", FLAG, False,
        "Let a pipeline fetch the URLs and open the paths that callers send.")
    weight_dtype: str | None = _var(
        "SAGESERVE_DTYPE", WEIGHT_DTYPE, None,
        "The weights' type: `float32`, `bfloat16` or `float16`.", "by the hardware")
    max_input_tokens: int | None = _var(
        "SAGESERVE_MAX_INPUT_TOKENS", whole(1), None,
        "The most tokens that the model reads at once.",
        "the model's positions; `2048` if they are relative")
    max_new_tokens: int = _var(
        "SAGESERVE_MAX_NEW_TOKENS", whole(1), 8192,
        "The most tokens to generate for one input, as far as the model has positions left.")
    max_sequences: int = _var(
        "SAGESERVE_MAX_SEQUENCES", whole(1), 64,
        "The most choices, or beams times returned sequences, for one input.")
    max_inputs: int | None = _var(
        "SAGESERVE_MAX_INPUTS", whole(1), None,
        "The most inputs times labels in one request.",
        "`100000`; none in batch transform")
    max_audio_seconds: int = _var(
        "SAGESERVE_MAX_AUDIO_SECONDS", SECONDS, 3600,
        "The most audio in one request.")
    nest_embeddings: bool = _var(
        "SAGESERVE_NEST_EMBEDDINGS", FLAG, False,
        "Answer a lone text under `inputs` with a list of one vector, as TEI does.")

    host: str = _var("SAGESERVE_HOST", TEXT, "0.0.0.0", "The address to listen on.")
    port: int = _var("SAGEMAKER_BIND_TO_PORT", PORT, 8080, "The port to listen on.")
    safe_ports: range | None = _var(
        "SAGEMAKER_SAFE_PORT_RANGE", PORT_RANGE, None,
        "A range, such as `9000-9100`, for TorchServe's two loopback ports.", "any free ports")

    batch_size: int | None = _var(
        "SAGEMAKER_TS_BATCH_SIZE", COUNT, None, "The most requests in one batch.",
        "`1`; automatic for Hugging Face encoders")
    max_batch_delay: int | None = _var(
        "SAGEMAKER_TS_MAX_BATCH_DELAY", MILLISECONDS, None,
        "Milliseconds to wait for a batch to fill. `0` takes what is waiting.",
        "`100`; automatic on the direct engine")
    batch_mode: str | None = _var(
        "SAGESERVE_BATCH_MODE", BATCH_MODE, None,
        "`concat` joins a batch into one call. Use it only if rows are independent.", "`loop`")
    min_workers: int | None = _var(
        "SAGEMAKER_TS_MIN_WORKERS", COUNT, None, "Workers to start with.",
        "[by the machine](workers.md)")
    max_workers: int | None = _var(
        "SAGEMAKER_TS_MAX_WORKERS", COUNT, None,
        "Workers to grow to while requests keep waiting.", "the minimum")
    worker_idle_seconds: int = _var(
        "SAGESERVE_WORKER_IDLE_SECONDS", SECONDS, 300,
        "On the direct engine, a worker above the minimum leaves after this long without work.")
    worker_concurrency: int | None = _var(
        "SAGESERVE_WORKER_CONCURRENCY", CONCURRENCY, None,
        "Requests that each worker runs at once. Above 1, hooks must be thread-safe.",
        "`1`; `64` for a language model")
    default_workers: int | None = _alias(
        "TS_DEFAULT_WORKERS_PER_MODEL", whole(0, 100_000), "SAGEMAKER_TS_MIN_WORKERS")
    server_workers: int | None = _alias(
        "SAGEMAKER_MODEL_SERVER_WORKERS", whole(0, 100_000), "SAGEMAKER_TS_MIN_WORKERS")
    gpu_per_worker: bool = _var(
        "SAGESERVE_GPU_PER_WORKER", FLAG, False, "Show each worker only its own GPU, as id 0.",
        "`true` with several GPUs and the default loader")
    number_of_gpu: int | None = _var(
        "TS_NUMBER_OF_GPU", whole(0), None, "Use at most this many GPUs.", "all")
    cuda_compat_dir: Path | None = _var(
        "SAGESERVE_CUDA_COMPAT_DIR", PATH, None,
        "CUDA's compatibility libraries, for workers to use if the driver is older.")
    memory_limit_mb: int | None = _var(
        "SAGESERVE_MEMORY_LIMIT_MB", whole(1), None,
        "A budget in MiB for all of the server's processes. "
        "Over it, loads get 507 and workers that have grown are replaced.")

    sessions: bool = _var(
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS", FLAG, False,
        "Keep a session's state in one worker, and send its requests there.")
    session_seconds: int = _var(
        "SAGEMAKER_SESSIONS_EXPIRATION", SECONDS, 1200,
        "Seconds from a session's opening to its expiry.")
    max_sessions: int = _var(
        "SAGESERVE_MAX_SESSIONS", COUNT, 1000, "Sessions that may be open for each model.")

    response_timeout: int | None = _var(
        "SAGEMAKER_TS_RESPONSE_TIMEOUT", SECONDS, None,
        "Seconds that a request may run.", "`120`; `600` in batch transform")
    default_timeout: int | None = _alias(
        "TS_DEFAULT_RESPONSE_TIMEOUT", SECONDS, "SAGEMAKER_TS_RESPONSE_TIMEOUT")
    server_timeout_seconds: int | None = _alias(
        "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", SECONDS, "SAGEMAKER_TS_RESPONSE_TIMEOUT")
    server_timeout: int | None = _alias(
        "SAGEMAKER_MODEL_SERVER_TIMEOUT", SECONDS, "SAGEMAKER_TS_RESPONSE_TIMEOUT")
    startup_timeout: int | None = _var(
        "SAGEMAKER_STARTUP_TIMEOUT", SECONDS, None,
        "Seconds that a worker may take to load its model.", "`3600`")
    default_startup_timeout: int | None = _alias(
        "TS_DEFAULT_STARTUP_TIMEOUT", SECONDS, "SAGEMAKER_STARTUP_TIMEOUT")
    queue_size: int | None = _var(
        "TS_JOB_QUEUE_SIZE", COUNT, None,
        "Requests that may wait for each model, and as many again for its sessions.", "`100`")
    queue_timeout: int = _var(
        "SAGESERVE_QUEUE_TIMEOUT", SECONDS, 3600, "Seconds that a request may wait for a worker.")
    client_timeout: int = _var(
        "SAGESERVE_CLIENT_TIMEOUT", SECONDS, 30,
        "Seconds that a caller may stall while it sends a request or reads a reply.")

    max_request_size: int = _var(
        "TS_MAX_REQUEST_SIZE", BYTES, 25 * MIB, "The largest request body, in bytes.")
    max_response_size: int = _var(
        "TS_MAX_RESPONSE_SIZE", BYTES, 25 * MIB, "The largest reply or stream chunk, in bytes.")
    default_accept: str = _var(
        "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", MEDIA_TYPE,
        "application/json", "The reply type when `Accept` is missing or `*/*`.")
    input_dtype: str | None = _var(
        "SAGESERVE_INPUT_DTYPE",
        one_of("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "bool"),
        None, "The dtype of decoded numbers: `float16`, `bfloat16`, `float32`, `float64`, `int32`, "
        "`int64`, `uint8` or `bool`.", "what the model needs")
    channels_last: bool = _var(
        "SAGESERVE_CHANNELS_LAST", FLAG, True,
        "Speed up TorchScript convolutions on a CPU, under the default loader and predict.",
        "`true`; `false` with many models")
    allow_pickle: bool = _var(
        "SAGESERVE_ALLOW_PICKLE", FLAG, False,
        "Unpickle NPY bodies that hold objects, also in `sagemaker_inference.decoder`. "
        "Any caller can then run code in the worker.")
    max_image_pixels: int = _var(
        "SAGESERVE_MAX_IMAGE_PIXELS", whole(1), 50_000_000,
        "The largest image that the default decoder opens.")

    # AWS's Hugging Face images run on Multi Model Server, and their guides have users set these.
    mms_workers: int | None = _alias(
        "MMS_DEFAULT_WORKERS_PER_MODEL", whole(0, 100_000), "SAGEMAKER_TS_MIN_WORKERS")
    # That server counts this in minutes, but the guides give values such as 900, meant as seconds.
    mms_timeout: int | None = _alias(
        "MMS_DEFAULT_RESPONSE_TIMEOUT", SECONDS, "SAGEMAKER_TS_RESPONSE_TIMEOUT")
    mms_queue_size: int | None = _alias("MMS_JOB_QUEUE_SIZE", COUNT, "TS_JOB_QUEUE_SIZE")
    mms_max_request_size: int | None = _alias("MMS_MAX_REQUEST_SIZE", BYTES, "TS_MAX_REQUEST_SIZE")
    mms_max_response_size: int | None = _alias(
        "MMS_MAX_RESPONSE_SIZE", BYTES, "TS_MAX_RESPONSE_SIZE")

    batch_transform: bool = _var(
        "SAGEMAKER_BATCH", FLAG, False, "Set by SageMaker in a batch transform job.")
    max_payload_mb: int | None = _var(
        "SAGEMAKER_MAX_PAYLOAD_IN_MB", whole(0), None,
        "Raises both size limits to this many MiB. `0` raises them to 2 GiB.")
    max_concurrent_transforms: int | None = _var(
        "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS", whole(0), None,
        "The job's concurrency, which `/execution-parameters` repeats.")
    batch_strategy: str | None = _var(
        "SAGEMAKER_BATCH_STRATEGY",
        one_of("SINGLE_RECORD", "MULTI_RECORD", "SingleRecord", "MultiRecord"), None,
        "The job's strategy, which `/execution-parameters` repeats.")

    log_level: int = _var(
        "SAGEMAKER_CONTAINER_LOG_LEVEL", LOG_LEVEL,
        logging.INFO, "The log's level, as a number or a name.")
    log_format: str = _var(
        "SAGESERVE_LOG_FORMAT", LOG_FORMAT, "text", "`json` makes each record one line of JSON.")
    error_details: bool = _var(
        "SAGESERVE_ERROR_DETAILS", FLAG, False,
        "Show callers the text of any exception, and a handler service's traceback.",
        "`false`; `true` in the local commands and `Endpoint`")
    slow_request_ms: int | None = _var(
        "SAGESERVE_SLOW_REQUEST_MS", whole(1), None,
        "Log where a request is once it has run this long, and each hook's time.")
    access_log: bool = _var("SAGESERVE_ACCESS_LOG", FLAG, False, "Log a line for every request.")
    config_file: str | None = _var(
        "TS_CONFIG_FILE", TEXT, None, "Your own `config.properties`, merged into ours.")
    vmargs: tuple[str, ...] = _var(
        "SAGEMAKER_MODEL_SERVER_VMARGS", ARGUMENTS, (), "More flags for TorchServe's JVM.")
    decode_input_request: bool = _var(
        "TS_DECODE_INPUT_REQUEST", FLAG, True,
        "Parse JSON and text bodies for a prebuilt archive's handler.")
    limit_max_image_pixels: bool = _var(
        "TS_LIMIT_MAX_IMAGE_PIXELS", FLAG, True,
        "Keep Pillow's pixel limit in TorchServe's vision handlers.")
    service_envelope: str | None = _var(
        "TS_SERVICE_ENVELOPE", TEXT, None, "The envelope around a prebuilt archive's handler.")
    default_service_handler: str | None = _var(
        "TS_DEFAULT_SERVICE_HANDLER", TEXT, None, "The handler for an archive that names none.")
    metrics_config: str | None = _var(
        "TS_METRICS_CONFIG", TEXT, None, "A yaml file that declares `context.metrics` ahead.")
    hidden_variables: str | None = _var(
        "TS_BLACKLIST_ENV_VARS", TEXT, None, "A pattern of variable names to hide from workers.")

    # Where each value that was given came from, by field name.
    sources: Mapping[str, str] = field(default_factory=dict)
    has_thread_count: bool = False  # The user has sized the maths libraries' thread pools.
    csv_columns: Sequence[str] = ()  # Only a model's own yaml sets it: see `for_model`.
    # These two come from that yaml as well. They are checked only for an adapter, since another
    # model's script may use the keys as it likes.
    base_model: object = None
    base_model_revision: object = None
    # fmt: on

    @classmethod
    def read(cls, environ: Mapping[str, str], file: Mapping[str, str] | None = None) -> "Settings":
        """Parse the environment. `file` has the user's properties, which `TS_*` variables beat."""
        values: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for attribute, variable in variables().items():
            text, source = environ.get(variable.name, ""), variable.name
            if not text.strip() and file and variable.name.startswith("TS_"):
                key = variable.name.removeprefix("TS_").lower()
                text, source = file.get(key, ""), f"{key} in TS_CONFIG_FILE"
            if text.strip():
                values[attribute] = variable.validator.parse(text, source)
                sources[attribute] = source

        for limit, fallback in SIZE_LIMITS.items():
            if limit not in values and fallback in values:
                values[limit], sources[limit] = values[fallback], sources[fallback]
        if (payload := values.get("max_payload_mb")) is not None:
            raised = min(payload * MIB, MAX_INT) if payload else MAX_INT
            for limit in SIZE_LIMITS:
                if raised > values.get(limit, getattr(cls, limit)):
                    values[limit], sources[limit] = raised, sources["max_payload_mb"]
        _choose_engine(values, sources)
        if values.get("stock_worker") and values.get("engine") == "direct":
            raise SettingError(
                "SAGESERVE_STOCK_WORKER needs TorchServe's JVM, but SAGESERVE_ENGINE is direct. "
                "Unset one of them."
            )
        if values.get("multi_model"):  # With many models, a quick load matters more.
            values.setdefault("channels_last", False)
        has_thread_count = any(environ.get(name, "").strip() for name in _THREAD_VARIABLES)
        return cls(**values, sources=sources, has_thread_count=has_thread_count)

    @property
    def model_folder(self) -> Path:
        """The model, or the folder of models on a multi-model endpoint."""
        return self.model_dir or self.base_dir / ("models" if self.multi_model else "model")

    def for_model(self, model_yaml: Mapping[str, Any]) -> "Settings":
        """Return the settings that one model's backend gets, with its model-config.yaml applied.

        They are written to a file for its workers, so the secrets are left out.
        """

        def choose(variable: str | None, key: str, validator: Validator) -> Any:
            """The variable wins for a single model, and the yaml on a multi-model endpoint."""
            own = model_yaml.get(key)
            yaml_wins = own and (self.multi_model or not variable)
            return validator.parse(own, key) if yaml_wins else variable

        secrets: dict[str, Any] = {
            name: None for name, variable in variables().items() if variable.validator is SECRET
        }
        return replace(
            self,
            hf_task=choose(self.hf_task, "hfTask", TEXT),
            weight_dtype=choose(self.weight_dtype, "weightDtype", WEIGHT_DTYPE),
            batch_mode=choose(self.batch_mode, "batchMode", BATCH_MODE) or "loop",
            csv_columns=csv_columns(model_yaml),
            base_model=model_yaml.get(BASE_KEY),
            base_model_revision=model_yaml.get(BASE_REVISION_KEY),
            vmargs=(),  # The JVM's flags may hold a password too.
            **secrets,
        )

    def for_language_model(self) -> "Settings":
        """Choose the direct engine if none is given, since only that can run requests at once."""
        if "engine" in self.sources or self.stock_worker:
            return self
        return replace(self, engine="direct", sources={**self.sources, "engine": LANGUAGE_MODEL})

    def handler_for(self, archives_own: str | None) -> str | None:
        """Return the TorchServe handler that serves a model in place of its hooks, if any."""
        if archives_own is not None:
            return archives_own or self.default_service_handler or ""
        return self.handler if self.handler != BUILT_IN_SERVICE else None


def _choose_engine(values: dict[str, Any], sources: dict[str, str]) -> None:
    """Switch to the direct engine for concurrency or sessions, or raise if another was chosen.

    TorchServe can neither give a worker several requests, nor send one to a given worker.
    """
    if values.get("worker_concurrency", 1) > 1:
        source = sources["worker_concurrency"]
    elif values.get("sessions"):
        source = sources["sessions"]
    else:
        return
    if values.get("engine") == "direct":
        return
    if "engine" in values or values.get("stock_worker"):
        raise SettingError(needs_direct_engine(source, values.get("stock_worker", False)))
    values["engine"], sources["engine"] = "direct", source


def variables() -> dict[str, Variable]:
    """Return the declarations, by field name."""
    return {f.name: f.metadata["variable"] for f in fields(Settings) if f.metadata}
