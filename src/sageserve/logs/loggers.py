"""The logger of our own lines in a worker.

It is outside the registry of `logging`, so `dictConfig` and `disable` in a script cannot reach it.
"""

import logging

log = logging.Manager(logging.root).getLogger("sageserve")


def _show_exception(record: logging.LogRecord) -> bool:
    """For formatters that are not ours, and so do not know that field: pytest's, TorchServe's."""
    record.exc_text = getattr(record, "exception", None)
    return True


log.addFilter(_show_exception)
