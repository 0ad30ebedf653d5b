"""The differences that docs/migration.md explains, and the way back to the old behaviour."""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sageserve.cli.comparer import Difference, leaves, parse
from sageserve.cli.sample import Response, Sample
from sageserve.config.media_types import Format, bare_type, structure_of

_ROUNDING = 1e-3
_OBJECT_DTYPE = re.compile(rb"\x93NUMPY.{4}[^\n]*'\|O'", re.DOTALL)  # In an NPY file's header.
_EMPTY_CELL = re.compile(rb"^ *,|, *(,|\r?$)", re.MULTILINE)


@dataclass(frozen=True)
class Evidence:
    difference: Difference
    sample: Sample
    old: Response
    new: Response
    hooks: Collection[str] | None  # The script's own. None for a TorchServe handler.

    def is_default(self, hook: str) -> bool:
        others = ("transform_fn", f"batch_{hook}")
        return self.hooks is not None and not {hook, *others}.intersection(self.hooks)

    def is_refused(self, status: int) -> bool:
        return self.old.ok and self.new.status == status

    @property
    def sent_type(self) -> str:
        return bare_type(self.sample.headers.get("Content-Type", ""))

    @property
    def got(self) -> Format | None:
        """What both sides have answered in, if both have."""
        is_alike = self.difference.kind != "status" and self.difference.place != "Content-Type"
        return structure_of(self.new.content_type) if is_alike else None


def hint_for(evidence: Evidence) -> str | None:
    for applies, hint in _HINTS:
        with contextlib.suppress(ValueError, RecursionError):  # A body that cannot be read.
            if applies(evidence):
                return hint
    return None


def _is_one_row(e: Evidence) -> bool:
    is_row = e.sent_type == "text/csv" and len(e.sample.body.strip().splitlines()) == 1
    if not (is_row and e.difference.kind == "shape" and e.is_default("predict_fn")):
        return False
    old, new = (list(leaves(parse(r.body, e.new.content_type).value)) for r in (e.old, e.new))
    return len(old) == len(new) and "absent" not in (e.difference.old, e.difference.new)


def _is_pickled_request(e: Evidence) -> bool:
    return e.is_refused(400) and bool(_OBJECT_DTYPE.match(e.sample.body))


def _has_empty_cell(e: Evidence) -> bool:
    is_default_csv = e.sent_type == "text/csv" and e.is_default("input_fn")
    is_refused = e.is_refused(400) and is_default_csv and e.is_default("predict_fn")
    return is_refused and bool(_EMPTY_CELL.search(e.sample.body))


def _is_csv_text(e: Evidence) -> bool:
    hopen_lines = b'"' in e.new.body or b"{" in e.old.body
    is_recut = e.got is Format.CSV and e.difference.kind != "value"
    return is_recut and e.is_default("output_fn") and hopen_lines


def _is_spacing(e: Evidence) -> bool:
    is_bytes = e.difference.place.startswith("byte ")
    return is_bytes and json.loads(e.old.body) == json.loads(e.new.body)


def _is_pickled_dict(e: Evidence) -> bool:
    return e.got is Format.NPY and b"torch._utils" in e.old.body and e.is_default("output_fn")


def _is_cast(e: Evidence) -> bool:
    is_changed = e.difference.place == "dtype" or (e.new.ok and e.old.status == 500)
    return is_changed and structure_of(e.sent_type) is Format.NPY and e.is_default("predict_fn")


def _is_rounding(e: Evidence) -> bool:
    gap = e.difference.gap
    is_small = e.difference.kind == "value" and gap is not None and gap < _ROUNDING
    return is_small and e.is_default("predict_fn") and e.is_default("model_fn")


def _is_decoded(e: Evidence) -> bool:
    is_text = e.sent_type == "application/json" or e.sent_type.startswith("text/")
    return e.hooks is None and is_text and e.old.ok and e.new.status >= 500


_HINTS: list[tuple[Callable[[Evidence], bool], str]] = [
    (
        _is_one_row,
        "The default predict now takes one CSV row as a table of one row, so the reply is [[...]]. "
        "For the old reply, add to the script: def predict_fn(data, model): return model(data)",
    ),
    (
        _is_pickled_request,
        "Pickled NPY bodies are now refused, since any caller could run code. If you trust every "
        "caller, set SAGESERVE_ALLOW_PICKLE=true.",
    ),
    (
        _has_empty_cell,
        "An empty CSV cell used to become 0, -1 or NaN, and the default predict now refuses it. To "
        "fill it in as before, write input_fn.",
    ),
    (
        lambda e: e.old.status == 413,
        "Bodies may now have 25 MiB. For the old limit, set TS_MAX_REQUEST_SIZE=6553500.",
    ),
    (
        lambda e: e.old.status == 500 and e.new.status >= 400,
        "Errors now have a fitting status and a JSON body, where all were 500 with a traceback. "
        "Read tracebacks in the log. For a wrong shape to stay 500, write predict_fn.",
    ),
    (
        lambda e: e.is_refused(406),
        "The model cannot write the type that was asked for. A capture does not record Accept, so "
        "give the one that your callers send with --accept.",
    ),
    (
        lambda e: (
            e.difference.place == "Content-Type" and "," in e.sample.headers.get("Accept", "")
        ),
        "In Accept, q-values now count and more types are known. For the old type, send only it.",
    ),
    (
        lambda e: e.difference.place == "Content-Type" and not e.is_default("output_fn"),
        "A reply's type that the script sets through the context is now kept. If it sets one, "
        "remove that for the old type.",
    ),
    (
        lambda e: e.sent_type in ("multipart/form-data", "application/x-www-form-urlencoded"),
        "A form used to be split, and the script now gets its whole body. Split it in input_fn.",
    ),
    (
        _is_decoded,
        "A handler now gets JSON and text bodies parsed. If it expects bytes, set "
        "TS_DECODE_INPUT_REQUEST=false.",
    ),
    (
        _is_cast,
        "The default predict now casts its input to the model's dtype. To choose the dtype, set "
        "SAGESERVE_INPUT_DTYPE.",
    ),
    (
        _is_pickled_dict,
        "A dict sent back as NPY now holds numpy arrays, not tensors. Pickles are never loaded "
        "here, so their values were not compared. For the old reply, write output_fn.",
    ),
    (
        _is_spacing,
        "JSON is now written compactly, with the same values. For the old bytes, return your own "
        "json.dumps.",
    ),
    (
        _is_rounding,
        "This looks like rounding. TorchScript convolutions now run with channels last: if the "
        "model has any, try SAGESERVE_CHANNELS_LAST=false. Otherwise raise --rtol.",
    ),
    (
        _is_csv_text,
        "CSV replies now quote text, and write dicts as columns. To undo it, write output_fn.",
    ),
]
