"""From a model folder to something that TorchServe can load."""
