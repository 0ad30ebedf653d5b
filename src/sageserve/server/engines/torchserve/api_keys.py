"""The keys that TorchServe asks of every client.

Our own connections use private sockets and would need none. But TorchServe's gRPC services cannot
be turned off, and the same check is all that keeps other local processes out of them.
"""

import json
from pathlib import Path

from sageserve.errors import SageserveError

# By default the keys expire after an hour, and the JVM would then refuse us too.
LIFETIME_MINUTES = 100 * 365 * 24 * 60


class ApiKeys:
    """The value of the `Authorization` header for each API. Both are empty until `read`."""

    def __init__(self, file: Path) -> None:
        self.inference = self.management = ""
        self._file = file

    def read(self) -> None:
        """Read the keys, which the JVM has written by the time that it reports its start."""
        try:
            keys = json.loads(self._file.read_bytes())
        except (OSError, ValueError) as error:
            raise SageserveError(f"TorchServe's API keys cannot be read: {error}.") from None
        self.inference = f"Bearer {keys['inference']['key']}"
        self.management = f"Bearer {keys['management']['key']}"
