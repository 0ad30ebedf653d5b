"""Download the pretrained weights of an example from huggingface.co into its model folder.

Usage: python download.py autocomplete|chat|embeddings|streaming [OUTPUT]
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.utils import filter_repo_objects

EXAMPLES = Path(__file__).resolve().parent
SOURCES = {
    "autocomplete": "distilbert/distilgpt2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "streaming": "distilbert/distilgpt2",
}
# The repositories also hold the same weights in several other formats.
FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "token*.json",
    "vocab.*",
]


def download(example, output=None):
    model = EXAMPLES / example / "model"
    output = output.resolve() if output else model
    if output != model:
        shutil.copytree(model, output, ignore=shutil.ignore_patterns("weights"), dirs_exist_ok=True)
    source, weights = SOURCES[example], output / "weights"
    weights.mkdir(exist_ok=True)
    for name in filter_repo_objects(list_repo_files(source), allow_patterns=FILES):
        shutil.copyfile(hf_hub_download(source, name), weights / name)
    print(f"Wrote {weights}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Download an example's weights.")
    parser.add_argument("example", choices=SOURCES)
    parser.add_argument("output", nargs="?", type=Path, help="write the model folder here instead")
    download(**vars(parser.parse_args()))
