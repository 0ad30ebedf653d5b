"""The default engine. TorchServe's JVM forms batches, picks workers and assigns GPUs.

TorchServe gets no more security fixes, so it is kept private. It listens in our temp folder, no
caller's byte reaches it, and none of its routes is forwarded.
"""
