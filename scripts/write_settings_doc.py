"""Writes the reference of settings from the declarations in `sageserve.config.settings`."""

from pathlib import Path

from sageserve.config.settings import IGNORED, Settings, variables

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "settings.md"

# Each section's title, by the first of its fields in `Settings`.
SECTIONS = {
    "engine": "The model",
    "toolkit": "Hugging Face",
    "host": "The network",
    "batch_size": "Batching and workers",
    "sessions": "Sessions",
    "response_timeout": "Timeouts and limits",
    "default_accept": "Bodies",
    "batch_transform": "Batch transform",
    "log_level": "Logs",
    "config_file": "TorchServe",
}

TEMPLATE = """\
# Settings

<!-- Written by scripts/write_settings_doc.py. Edit that or src/sageserve/config/settings.py. -->

Every setting is an environment variable, and an empty one counts as unset. A bad value stops the
start, with a message that gives the allowed range. `sageserve config` prints the values in force
and their sources.

{sections}

## Other names

These variables set the same things as those above. A count of 0 workers means unset.

{other_names}

Multi Model Server counts its timeout in minutes. Here it counts seconds, which is what AWS's guides
mean by it.

These variables are ignored: {ignored}.

## model-config.yaml

This file lies in the model's root or in `code/`. A TorchServe archive's manifest names its own.
Keys of your own reach `context.model_yaml_config`, and TorchServe's `deviceType` and `deviceIds`
work too.

```yaml
batchSize: 16
maxBatchDelay: 10     # milliseconds
batchMode: concat
minWorkers: 1
maxWorkers: 4
workerConcurrency: 32
responseTimeout: 30   # seconds
startupTimeout: 600   # seconds
jobQueueSize: 200
shareModel: true
warmupRequests: [sample.json]
csvColumns: [age, income]
hfTask: summarization
weightDtype: float32
baseModel: distilbert/distilbert-base-uncased
baseModelRevision: main
```

## Which source wins

The strongest source comes first, and one that is overruled gets a warning.

1. The model's yaml, on a multi-model endpoint
2. `SAGEMAKER_TS_*`, `SAGESERVE_*` and `HF_*`
3. The `model_snapshot=` or `models=` block of `TS_CONFIG_FILE`
4. `TS_*`, and then those keys in that file
5. `SAGEMAKER_MODEL_SERVER_*` and `SAGEMAKER_STARTUP_TIMEOUT`
6. The model's yaml, for a single model
7. `MMS_*`
"""


def render():
    lines, other_names = [], {}
    for attribute, variable in variables().items():
        if attribute in SECTIONS:
            lines += ["", f"## {SECTIONS[attribute]}", "", "| Variable | Default | Meaning |"]
            lines.append("|---|---|---|")
        if variable.alias_of:
            other_names.setdefault(variable.alias_of, []).append(variable.name)
        else:
            lines.append(row(variable, getattr(Settings, attribute)))
    return TEMPLATE.format(
        sections="\n".join(lines).strip(),
        other_names="\n".join(f"- `{main}`: {listed(each)}" for main, each in other_names.items()),
        ignored=listed(IGNORED),
    )


def row(variable, default):
    shown = "" if default in (None, ()) else f"`{str(default).lower()}`"
    return f"| `{variable.name}` | {variable.shown_default or shown} | {variable.help} |"


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(render())
