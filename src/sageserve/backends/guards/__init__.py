"""Patches that keep `sagemaker_inference` from loading pickles and sending tracebacks."""
