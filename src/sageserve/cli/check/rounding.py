"""Tell whether one server's replies to the same request vary by more than rounding.

`compare` asks another question, of two programs: it parses a body by its media type, and says where
two differ. Here both bodies come from the same code, so all around their numbers must be equal to
the byte. That needs no parser, and so holds for any media type, and for numbers within a text.
"""

import io
import re
from typing import Any

from sageserve.cli.sample import Response

_RTOL, _ATOL = 1e-4, 1e-5
# Each reply in OpenAI's or Cohere's format, and each call of a tool, has its own id and time.
_REPLY_STAMP = re.compile(rb'"id":"(chatcmpl-|cmpl-|rerank-|call_)\w+"(,"created":\d+)?')
_NUMBER_IN_TEXT = re.compile(rb"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)")


def differ_only_by_rounding(one: Response, other: Response) -> bool:
    """Whether two bodies are the same but for small moves of their numbers.

    Rounding changes as TorchScript optimises a model over its first calls.
    """
    if one.body == other.body:
        return True
    import numpy as np  # The command's start does not wait for NumPy.

    try:
        (rest, numbers), (other_rest, others) = _split(one.body), _split(other.body)
        return rest == other_rest and np.allclose(numbers, others, _RTOL, _ATOL, equal_nan=True)
    except (TypeError, ValueError):
        return False


def _split(body: bytes) -> tuple[object, Any]:
    """Return what surrounds a body's numbers, and the numbers."""
    if body.startswith(b"\x93NUMPY"):
        import numpy as np

        array = np.load(io.BytesIO(body), allow_pickle=False)
        return array.shape, array
    pieces = _NUMBER_IN_TEXT.split(_REPLY_STAMP.sub(b"", body))
    return pieces[::2], list(map(float, pieces[1::2]))
