"""`sageserve compare`."""
