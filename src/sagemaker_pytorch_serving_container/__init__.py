"""The import names of sagemaker-pytorch-inference, as thin wrappers over sageserve."""
