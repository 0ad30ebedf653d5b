"""Test an inference script in your own process. See docs/testing.md."""

from sageserve.testing.calls import Response
from sageserve.testing.endpoint import Endpoint, Session

__all__ = ["Endpoint", "Response", "Session"]
