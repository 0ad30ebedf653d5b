"""Small model folders for tests."""

import textwrap
import warnings
from pathlib import Path

import torch

PUPPET = Path(__file__).with_name("puppet.py").read_text()


def network(seed=0):
    """An MLP from 4 numbers to 3."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).eval()


def expected(rows, seed=0):
    with torch.no_grad():
        return network(seed)(torch.tensor(rows, dtype=torch.float32))


def assert_predicts(values, rows, seed=0):
    torch.testing.assert_close(torch.tensor(values, dtype=torch.float32), expected(rows, seed))


def write_files(folder, files):
    for name, content in files.items():
        file = Path(folder, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
    return Path(folder)


def write_model(folder, script=None, files=None, seed=0):
    """Write `network(seed)` as model.pt, with a script as code/inference.py."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls TorchScript deprecated.
        torch.jit.script(network(seed)).save(str(Path(folder, "model.pt")))
    return write_files(
        folder, {**({"code/inference.py": script} if script else {}), **(files or {})}
    )


def base_with(base_dir, script=None, files=None):
    """A SAGEMAKER_BASE_DIR with one model in it."""
    write_model(Path(base_dir, "model"), script, files)
    return base_dir
