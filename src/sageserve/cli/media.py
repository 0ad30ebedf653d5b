"""The structure behind a media type. The codecs know it too, but importing them loads torch."""

import enum


class Structure(enum.Enum):
    JSON = "JSON"
    JSON_LINES = "JSON Lines"
    CSV = "CSV"
    NPY = "NPY"


_TSV = "text/tab-separated-values"
_STRUCTURES = {
    "application/json": Structure.JSON,
    "application/jsonlines": Structure.JSON_LINES,
    "application/jsonl": Structure.JSON_LINES,
    "application/x-jsonlines": Structure.JSON_LINES,
    "application/x-ndjson": Structure.JSON_LINES,
    "text/csv": Structure.CSV,
    _TSV: Structure.CSV,
    "application/x-npy": Structure.NPY,
    "tensor/pt": Structure.NPY,
}


def bare(media_type: str) -> str:
    """Without parameters such as the charset."""
    return media_type.partition(";")[0].strip().lower()


def structure_of(media_type: str) -> Structure | None:
    name = bare(media_type)
    return Structure.JSON if name.endswith("+json") else _STRUCTURES.get(name)


def delimiter_of(media_type: str) -> str | None:
    """What separates the cells, if it is a table."""
    if structure_of(media_type) is not Structure.CSV:
        return None
    return "\t" if bare(media_type) == _TSV else ","
