"""What a script finds in its process, as it would in sagemaker-pytorch-inference's worker."""

import os
import sys

from sageserve.backends.script import importer
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.diagnostics import prints, script_log


def set_up(spec: WorkerSpec) -> None:
    prints.set_up()
    script_log.set_up(spec)
    sys.argv[:] = [spec.script_file or "worker"]
    # Without it, python-dotenv takes us for a prompt. A spawned child runs it, so it has no code.
    sys.modules["__main__"].__file__ = os.path.join(os.path.dirname(__file__), "__init__.py")
    sys.dont_write_bytecode = True  # The model's folder is not ours to write to.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.chdir(spec.root)
    importer.put_first(spec.import_paths)


def export_import_paths(spec: WorkerSpec) -> None:
    """Let a Python that the script starts find the script's modules."""
    paths = [*importer.leading(spec.import_paths), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
