"""Writes docs/settings.md from the declarations in `sageserve.config.settings`."""

from pathlib import Path

from sageserve.config.settings import IGNORED, Settings, variables
from sageserve.config.validators import TEXT

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"

TEMPLATE = """\
# Settings

<!-- Written by scripts/write_settings_doc.py. Edit that or src/sageserve/config/settings.py. -->

Every setting is an environment variable. An empty value means unset. A bad value stops start-up
with exit code 2, and an unknown `SAGEMAKER_TS_*`, `SAGESERVE_*` or `MMS_*` name gets a warning.
`sageserve config` prints the values in force and their sources.

| Variable | Default | Meaning | Values |
|---|---|---|---|
{rows}

Ignored, with one log line: {ignored}.

## Which source wins

Strongest first. A source that is overruled gets a warning.

| Source | Can set |
|---|---|
| The model's `model-config.yaml`, on a multi-model endpoint | every key below |
| `SAGEMAKER_TS_*`, `SAGESERVE_BATCH_MODE` | batch size, delay and mode, workers, timeout |
| `SAGESERVE_SHARE_MODEL` | sharing |
| The `model_snapshot=` or `models=` block of `TS_CONFIG_FILE` | every key below |
| `TS_DEFAULT_*` and `TS_JOB_QUEUE_SIZE`, then those keys in the file | workers, timeouts, queue |
| `SAGEMAKER_MODEL_SERVER_*`, `SAGEMAKER_STARTUP_TIMEOUT` | workers, timeouts |
| The model's `model-config.yaml`, for a single model | every key below |
| `MMS_*` | workers, timeout, queue, size limits |
| Defaults | |

Multi Model Server counts `MMS_DEFAULT_RESPONSE_TIMEOUT` in minutes, but AWS's guides give values
such as `900` that are meant as seconds. Here it counts seconds.

`model-config.yaml` lies in the model's folder. For a prebuilt archive, it is the file that the
manifest names. A bad value for one of these keys is fatal. Other keys are yours: the whole file
reaches `context.model_yaml_config`, with the values in force under our keys. TorchServe's
`deviceType` and `deviceIds` work too.

```yaml
batchSize: 16
maxBatchDelay: 10     # milliseconds
batchMode: concat
minWorkers: 1
maxWorkers: 4
workerConcurrency: 32   # needs the direct engine
responseTimeout: 30   # seconds
startupTimeout: 600   # seconds
jobQueueSize: 200
csvColumns: [age, income]   # see Content types
hfTask: summarization       # see Hugging Face
baseModel: distilbert/distilbert-base-uncased   # an adapter's base
shareModel: true            # see Sharing and warm-up
warmupRequests: [sample.json]
```

## Workers and threads

With no count given, a model gets one worker if any `SAGEMAKER_TS_*` variable is set, or on a
multi-model endpoint. Otherwise it gets one for each GPU, or for each usable core: the affinity
mask, cut down to the cgroup's CPU quota. A language model in
[shared steps](chat-formats.md#shared-steps) gets one for all cores.
A minimum above the maximum raises the maximum, with a
warning, unless a stronger source set the maximum. Workers times batch size may be up to 16,384:
a minimum beyond that is refused, and a maximum is lowered.

The cores are divided among the maximum number of workers, through `OMP_NUM_THREADS`, unless you
set that, `MKL_NUM_THREADS` or `OPENBLAS_NUM_THREADS`. A
script that changes such a variable as it is imported is imported again in a fresh interpreter,
where the change takes effect. Each worker has its own random seed.

## Memory and speed on a CPU

After its load, a worker has glibc keep the memory that it frees, so that the next request need not
fetch it from the kernel again. That covers blocks of up to 32 MiB, and up to 64 MiB at the end of
a heap. To choose for yourself, set `MALLOC_MMAP_THRESHOLD_`, `MALLOC_TRIM_THRESHOLD_` or
`GLIBC_TUNABLES`. glibc's defaults stand on a multi-model endpoint, where other models can use that
memory, and with `SAGESERVE_MEMORY_LIMIT_MB`, where it could pass for a leak.

If a model has large dense layers, try torch's `THP_MEM_ALLOC_ENABLE=1`, which asks for huge pages
for tensors of 2 MiB or more. Measure it: it makes the model faster on some CPUs and slower on
others. With older versions of torch, it also gives every small tensor a page of its own.

## Your own TorchServe configuration

`TS_CONFIG_FILE` and `TS_*` variables are merged into the generated `config.properties`, whose path
is in the log. A variable beats the file. `vmargs` reaches the JVM. Keys that would expose
TorchServe or bypass our workers (addresses, the model store, TLS, CORS, plugins, the metrics API)
are overruled, with a warning. sageserve enforces the size and queue limits and the timeouts itself,
so what TorchServe is given shows other numbers for them. The [direct engine](engines.md) takes the
same settings from these sources, and warns of those that only the JVM would read.
"""


def render():
    rows = []
    for attribute, variable in variables().items():
        value = getattr(Settings, attribute)
        shown = "" if value in (None, ()) else f"`{str(value).lower()}`"
        allowed = "" if variable.kind is TEXT else variable.kind.allowed
        cells = [f"`{variable.name}`", variable.shown_default or shown, variable.help, allowed]
        rows.append(f"| {' | '.join(cells)} |")
    ignored = ", ".join(f"`{name}`" for name in IGNORED)
    return TEMPLATE.format(rows="\n".join(rows), ignored=ignored)


if __name__ == "__main__":
    PAGE.write_text(render())
