"""`sageserve transform`."""
