"""Warnings about environment variables that look like settings and are not."""

import difflib
from collections.abc import Iterator, Mapping

from sageserve.config.settings import variables

_OUR_PREFIXES = ("SAGESERVE_", "SAGEMAKER_TS_")
# SageMaker, TorchServe, Hugging Face's libraries and scripts have such variables of their own.
_SHARED_PREFIXES = ("SAGE", "TS_", "HF_")
_TYPO_SIMILARITY = 0.9  # Names such as HF_MODEL_DIR and HF_MODEL_ID lie just below this.
_MAX_SUGGESTIONS = 4


def misspellings(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each variable that looks like one of ours and is not."""
    known = [variable.name for variable in variables().values()]
    for name in sorted(set(environ) - set(known)):
        spelling = name.upper()
        if spelling.startswith("MMS_"):
            followed = ", ".join(each for each in known if each.startswith("MMS_"))
            yield f"{name} has no effect. Of Multi Model Server's variables, {followed} work here."
        elif spelling.startswith(_OUR_PREFIXES):
            yield _warning(name, _near_spelling(spelling, known) or _with_same_words(spelling))
        elif spelling.startswith(_SHARED_PREFIXES) and (meant := _near_spelling(spelling, known)):
            yield _warning(name, meant)


def _near_spelling(spelling: str, known: list[str]) -> list[str]:
    return difflib.get_close_matches(spelling, known, n=1, cutoff=_TYPO_SIMILARITY)


def _with_same_words(guess: str) -> list[str]:
    """Return the settings whose names have all the words of a guess, apart from its prefix."""
    words = set(guess.split("_")) - {"SAGESERVE", "SAGEMAKER", "TS"}
    names = (variable.name for variable in variables().values() if not variable.alias_of)
    found = [name for name in names if words <= set(name.split("_"))]
    return found if len(found) <= _MAX_SUGGESTIONS else []


def _warning(name: str, meant: list[str]) -> str:
    advice = f"Did you mean {' or '.join(meant)}?" if meant else "`sageserve config` lists them."
    return f"{name} is not one of sageserve's settings. {advice}"
