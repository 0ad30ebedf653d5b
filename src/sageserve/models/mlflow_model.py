"""Reading the MLmodel file, in which MLflow says what it has saved and where."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sageserve.errors import ModelError
from sageserve.models.integrity import refuse_damaged

MLMODEL = "MLmodel"
_PYFUNC = "python_function"
_SAVE_AGAIN = "Save or download the model again with MLflow."


@dataclass(frozen=True)
class MlflowModel:
    """A folder that MLflow has saved, with the settings of each flavor that it can be loaded as."""

    folder: Path
    flavors: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "MlflowModel | None":
        """Read a folder's MLmodel file, or return None if it has none."""
        file = folder / MLMODEL
        if not os.path.lexists(file):
            return None
        refuse_damaged(file)
        try:
            content = yaml.safe_load(file.read_bytes())
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise ModelError(f"{file} is not valid YAML: {cause:.200}. {_SAVE_AGAIN}") from None
        flavors = content.get("flavors") if isinstance(content, dict) else None
        if not (flavors and isinstance(flavors, dict)):
            raise ModelError(f"{file} lists no flavors. {_SAVE_AGAIN}")
        return cls(folder, {str(k): v if isinstance(v, dict) else {} for k, v in flavors.items()})

    def text(self, flavor: str, key: str) -> str | None:
        value = self.flavors.get(flavor, {}).get(key)
        return value if isinstance(value, str) and value else None

    def subfolder(self, name: str) -> Path:
        """Return a folder that the file names, which must exist and lie inside the model."""
        path = Path(os.path.normpath(self.folder / name))
        if not (Path(os.path.normpath(self.folder)) in path.parents and os.path.isdir(path)):
            raise ModelError(
                f"{self.folder / MLMODEL} names the folder {name!r}, which is not in the model. "
                f"{_SAVE_AGAIN}"
            )
        return path

    def torch_folder(self) -> Path | None:
        """Return the folder with the file of the `pytorch` flavor, if the model has that flavor."""
        if "pytorch" not in self.flavors:
            return None
        return self.subfolder(self.text("pytorch", "model_data") or "data")

    def unused_settings(self) -> list[str]:
        """Name the saved settings that change the answers of MLflow's own server, but not ours."""
        saved = {
            "model_config": self.flavors.get(_PYFUNC, {}).get("config"),
            "prompt_template": self.text("transformers", "prompt_template"),
            "inference_task": self.text("transformers", "inference_task"),
        }
        return [name for name, value in saved.items() if value]

    def needs_mlflow(self) -> ModelError:
        """Explain that only MLflow itself can load this model."""
        flavor = next((name for name in self.flavors if name != _PYFUNC), _PYFUNC)
        module = "pytorch" if flavor == "pytorch" else "pyfunc"
        what = "a pickled module" if flavor == "pytorch" else f"a model of the flavor {flavor!r}"
        also = "" if flavor == "pytorch" else ", and call its predict from a predict_fn"
        return ModelError(
            f"{self.folder} holds {what} from MLflow, which only MLflow can load. Add mlflow and "
            f"the model's own packages to code/requirements.txt. In code/inference.py, return "
            f"mlflow.{module}.load_model(model_dir) from model_fn{also}."
        )
