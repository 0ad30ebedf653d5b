"""The public port: SageMaker's routes, admission, and the way to TorchServe and back."""
