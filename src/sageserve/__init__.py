"""Serve PyTorch models on Amazon SageMaker."""
