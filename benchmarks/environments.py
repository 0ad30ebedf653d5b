"""A virtual environment for each contender, with the same torch in all of them."""

import os
import shutil
import subprocess
import sys

from benchmarks.plan import EARLIER, HERE, LLAMA, WORK

SHARED = ["torch==2.13.0", "numpy", "transformers"]
PACKAGES = {
    "sageserve": ["peft", "--editable", f"{HERE.parent}[onnx]"],
    "incumbent": [
        "sagemaker-pytorch-inference==2.0.25",
        "torchserve==0.12.0",
        "torch-model-archiver==0.12.0",
        # It imports these two without declaring them; setuptools 82 dropped pkg_resources.
        "pyyaml",
        "setuptools<82",
    ],
    "toolkit": [
        "sagemaker-huggingface-inference-toolkit==2.6.0",
        "multi-model-server==1.1.11",
        "transformers<5",  # It imports names that version 5 dropped.
        "setuptools<82",
    ],
    "infinity": [
        "infinity-emb[torch,server,logging]==0.0.78",
        "optimum[onnxruntime]==1.24.0",
        "pyarrow<21",  # Infinity holds NumPy at 1, which the latest pyarrow refuses.
        "transformers<4.49",  # This release of Optimum refuses a later one.
    ],
    "library": ["sentence-transformers==6.3.0"],
    "ray": ["ray[serve]==2.61.0", "orjson"],
    "mosec": ["mosec==0.9.8", "orjson"],
    "litserve": ["litserve==0.2.19", "orjson"],
}
LLAMA_PACKAGE = "llama.cpp=9222=cpu*"
NATIVE = "native"  # Nothing is installed for it.


def of(contender):
    """The name of the environment that a contender runs in."""
    return contender.partition("-")[0]


def is_available(contender):
    """Whether a contender can be measured. A native llama-server is the user's to build."""
    return of(contender) != NATIVE or bool(os.environ.get("LLAMA_SERVER"))


def program(environment, name="python"):
    return WORK / "envs" / environment / "bin" / name


def llama_server(contender):
    if of(contender) == NATIVE:
        return os.environ["LLAMA_SERVER"]
    return str(program(LLAMA, "llama-server"))


def install(environment, commit):
    """Install an environment, unless it already has the packages that are wanted."""
    if environment == NATIVE:
        _check_native()
        return
    if environment == LLAMA:
        _install_llama()
        return
    if environment == EARLIER:
        ask = ["git", "-C", HERE, "rev-parse", "--verify", f"{commit}^{{commit}}"]
        source = f"git+{HERE.parent.as_uri()}@{subprocess.check_output(ask, text=True).strip()}"
        packages = [*SHARED, source]
    else:
        packages = SHARED + PACKAGES[environment]
    wanted = " ".join(packages)
    if environment == "sageserve":
        wanted += (HERE.parent / "setup.py").read_text()
    folder = program(environment).parents[1]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {environment} in {folder}", file=sys.stderr)
    if not program(environment, "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [program(environment, "pip"), "--quiet"]
    if environment == EARLIER:  # Commits share a version, so pip would keep the one that it has.
        subprocess.run([*pip, "uninstall", "--yes", "sageserve"], check=True)
    subprocess.run([*pip, "install", *packages], check=True)
    stamp.write_text(wanted)


def _check_native():
    given = os.environ["LLAMA_SERVER"]
    if not (os.path.isabs(given) and shutil.which(given)):
        sys.exit(f"LLAMA_SERVER must be the full path of a program, and {given!r} is not.")


def _install_llama():
    folder = program(LLAMA).parents[1]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == LLAMA_PACKAGE:
        return
    if not shutil.which("micromamba"):
        sys.exit(
            "llama-server is installed with micromamba, which is not on the PATH. "
            "Get it from https://mamba.readthedocs.io."
        )
    print(f"Installing {LLAMA} in {folder}", file=sys.stderr)
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder.resolve()]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", LLAMA_PACKAGE], check=True)
    stamp.write_text(LLAMA_PACKAGE)
