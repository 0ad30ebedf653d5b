"""Recognise the changes that docs/reference/differences.md lists, and say how to undo each."""

import contextlib
import json
import re

from sageserve.cli.compare.differences import Difference, leaves, parse
from sageserve.cli.sample import Response, Sample
from sageserve.config.media_types import Format, bare_type, structure_of

_MAX_ROUNDING = 1e-3
_OBJECT_DTYPE = re.compile(rb"\x93NUMPY.{4}[^\n]*'\|O'", re.DOTALL)  # An NPY header of objects.
_EMPTY_CELL = re.compile(rb"^ *,|, *(,|\r?$)", re.MULTILINE)


def hint_for(
    found: Difference, sample: Sample, old: Response, new: Response, hooks: list[str] | None
) -> str | None:
    """Return the first hint that applies. `hooks` are the script's own, or None for a handler."""

    def uses_default(*names: str) -> bool:
        overriding = {"transform_fn", *names, *(f"batch_{name}" for name in names)}
        return hooks is not None and overriding.isdisjoint(hooks)

    kind, place = found.kind, found.place
    sent = bare_type(sample.headers.get("Content-Type", ""))
    refusal = new.status if old.ok else 0  # The new status of a request that used to succeed.
    are_same_type = kind != "status" and place != "Content-Type"
    got = structure_of(new.content_type) if are_same_type else None

    is_one_row = sent == "text/csv" and len(sample.body.strip().splitlines()) == 1
    if is_one_row and uses_default("predict_fn") and _is_reshaped(found, old, new):
        return (
            "The default predict now takes one CSV row as a table of one row, so the reply is "
            "[[...]]. For the old reply, add to the script: def predict_fn(data, model): return "
            "model(data)"
        )
    if refusal == 400 and _OBJECT_DTYPE.match(sample.body):
        return (
            "Pickled NPY bodies are now refused, since any caller could run code. If you trust "
            "every caller, set SAGESERVE_ALLOW_PICKLE=true."
        )
    is_default_csv = sent == "text/csv" and uses_default("input_fn", "predict_fn")
    if refusal == 400 and is_default_csv and _EMPTY_CELL.search(sample.body):
        return (
            "An empty CSV cell used to become 0, -1 or NaN, and the default predict now refuses "
            "it. To fill it in as before, write input_fn."
        )
    if old.status == 413:
        return "Bodies may now have 25 MiB. For the old limit, set TS_MAX_REQUEST_SIZE=6553500."
    if old.status == 500 and new.status >= 400:
        return (
            "Errors now have a fitting status and a JSON body, where all were 500 with a "
            "traceback. Read tracebacks in the log. For a wrong shape to stay 500, write "
            "predict_fn."
        )
    if refusal == 406:
        return (
            "The model cannot write the type that was asked for. A capture does not record Accept, "
            "so give the one that your callers send with --accept."
        )
    if place == "Content-Type" and "," in sample.headers.get("Accept", ""):
        return (
            "In Accept, q-values now count and more types are known. For the old type, send only "
            "it."
        )
    if place == "Content-Type" and not uses_default("output_fn"):
        return (
            "A reply's type that the script sets through the context is now kept. If it sets one, "
            "remove that for the old type."
        )
    if sent in ("multipart/form-data", "application/x-www-form-urlencoded"):
        return (
            "A form used to be split, and the script now gets its whole body. Split it in input_fn."
        )
    is_text = sent == "application/json" or sent.startswith("text/")
    if hooks is None and is_text and refusal >= 500:
        return (
            "A handler now gets JSON and text bodies parsed. If it expects bytes, set "
            "TS_DECODE_INPUT_REQUEST=false."
        )
    may_be_cast = place == "dtype" or (new.ok and old.status == 500)
    if may_be_cast and structure_of(sent) is Format.NPY and uses_default("predict_fn"):
        return (
            "The default predict now casts its input to the model's dtype. To choose the dtype, "
            "set SAGESERVE_INPUT_DTYPE."
        )
    if got is Format.NPY and b"torch._utils" in old.body and uses_default("output_fn"):
        return (
            "A dict sent back as NPY now holds numpy arrays, not tensors. Pickles are never loaded "
            "here, so their values were not compared. For the old reply, write output_fn."
        )
    with contextlib.suppress(ValueError, RecursionError):  # The bodies may not be JSON.
        if place.startswith("byte ") and json.loads(old.body) == json.loads(new.body):
            return (
                "JSON is now written compactly, with the same values. For the old bytes, return "
                "your own json.dumps."
            )
    is_small = found.gap is not None and found.gap < _MAX_ROUNDING
    if kind == "value" and is_small and uses_default("model_fn", "predict_fn"):
        return (
            "This looks like rounding. TorchScript convolutions now run with channels last: if the "
            "model has any, try SAGESERVE_CHANNELS_LAST=false. Otherwise raise --rtol."
        )
    has_text = b'"' in new.body or b"{" in old.body
    if got is Format.CSV and kind != "value" and has_text and uses_default("output_fn"):
        return (
            "CSV replies now quote text, and write dicts as columns. To undo it, write output_fn."
        )
    return None


def _is_reshaped(found: Difference, old: Response, new: Response) -> bool:
    """Whether the new reply has as many values as the old, in another shape."""
    if found.kind != "shape" or "absent" in (found.old, found.new):
        return False
    try:
        before, after = (parse(reply.body, new.content_type).value for reply in (old, new))
        return len(list(leaves(before))) == len(list(leaves(after)))
    except (ValueError, RecursionError):
        return False
