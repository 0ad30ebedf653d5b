"""The default engine. TorchServe's JVM forms batches, picks workers and assigns GPUs."""
