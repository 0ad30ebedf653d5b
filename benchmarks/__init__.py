"""Measures sageserve beside other servers. See README.md."""
