"""Test an inference script in your own process. See docs/reference/testing.md."""

from sageserve.testing.endpoint import Endpoint, EndpointSession
from sageserve.testing.exchange import EndpointReply

__all__ = ["Endpoint", "EndpointReply", "EndpointSession"]
