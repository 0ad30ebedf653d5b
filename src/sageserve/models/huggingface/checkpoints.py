"""Choosing among the saved states of one model: a Trainer's checkpoints, or a cache's snapshots."""

import re
from pathlib import Path

from sageserve.models.files import final_component, read_json

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_STATE = "trainer_state.json"


def is_checkpoint(folder: Path) -> bool:
    return _CHECKPOINT.fullmatch(folder.name) is not None


def choose_version(folders: list[Path]) -> tuple[Path, str] | None:
    """Return the one that the files single out among several models, with the reason for that.

    The newest checkpoint is no such choice, since it may be overfitted or from an earlier run.
    """
    checkpoints = [folder for folder in folders if is_checkpoint(folder)]
    others = [folder for folder in folders if not is_checkpoint(folder)]
    if len(others) == 1 and _is_final(others[0]):
        return others[0], "the model that the Trainer saved apart from its checkpoints"
    if len({folder.parent for folder in folders}) > 1:
        return None
    if not others and (best := _best_checkpoint(checkpoints)):
        return best, f"the best checkpoint by {_STATE}"
    if snapshot := _main_snapshot(folders):
        return snapshot, "the snapshot that refs/main names"
    return None


def _is_final(folder: Path) -> bool:
    """Return whether `Trainer.save_model` wrote a folder, which tells it from a base model."""
    return (folder / "training_args.bin").exists() and not (folder / "optimizer.pt").exists()


def _best_checkpoint(checkpoints: list[Path]) -> Path | None:
    """Return the checkpoint that the newest state calls the best, if all are from one run."""
    in_order = sorted(checkpoints, key=lambda folder: int(folder.name.partition("-")[2]))
    places = [*in_order, checkpoints[0].parent]  # `Trainer.save_state` writes to their parent.
    states = [state for folder in places if (state := read_json(folder / _STATE))]
    if not states:
        return None
    # Within one run, each checkpoint's history is the start of the newest one's.
    histories = [each for state in states if isinstance(each := state.get("log_history"), list)]
    if any(history != histories[-1][: len(history)] for history in histories):
        return None
    name = final_component(states[-1].get("best_model_checkpoint"))
    return next((folder for folder in checkpoints if folder.name == name), None)


def _main_snapshot(snapshots: list[Path]) -> Path | None:
    """Return the snapshot of the main branch, if these folders lie in a copy of the Hub's cache."""
    try:
        commit = (snapshots[0].parent.parent / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None
    return next((folder for folder in snapshots if folder.name == commit), None)
