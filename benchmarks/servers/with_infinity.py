"""Infinity's own command, changed only so that two can run beside each other on ONNX Runtime."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from infinity_emb.cli import cli


def optimize_once(folder):
    """Infinity writes its optimised graph into the model's folder, so two starts would collide."""
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "model_optimized.onnx").exists():
            subprocess.run(["infinity_emb", *sys.argv[1:], "--preload-only"], check=True)
    if not (folder / "model_optimized.onnx").exists():
        sys.exit("Infinity could not optimise the graph, so it would not be at its best.")


def set_onnx_threads(count):
    """Infinity has no setting for them, and ONNX Runtime ignores OMP_NUM_THREADS."""
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, sess_options=None, **arguments):
            options = sess_options or onnxruntime.SessionOptions()
            options.intra_op_num_threads = count
            super().__init__(path, options, **arguments)

    onnxruntime.InferenceSession = Session


if "--engine=optimum" in sys.argv:
    optimize_once(Path(os.environ["MODEL_DIR"]))
    set_onnx_threads(int(os.environ["OMP_NUM_THREADS"]))
cli()
