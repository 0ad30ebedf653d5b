"""The public port: HTTP, SageMaker's routes, and metrics."""
