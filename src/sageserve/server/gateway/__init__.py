"""The public port: HTTP, SageMaker's routes, and metrics.

TorchServe's own port would not do: its ping is not readiness, it never drains, and its management
API runs anyone's code.
"""
