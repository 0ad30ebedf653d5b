"""The names that transformers, peft and sentence-transformers give to a model's files."""

import re

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # sentence-transformers lists a model's steps in this file.

# The libraries read the first of each of these lists that exists.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

WHOLE_TOKENIZER = "tokenizer.json"  # Without this file, a tokenizer is built from its vocabulary.
VOCABULARIES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
)
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Any one of these shows that a folder holds a tokenizer.
TOKENIZER_FILES = ("tokenizer_config.json", WHOLE_TOKENIZER, *VOCABULARIES)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)

# These files are named like weights, but serve only to resume a training.
TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states).*")
