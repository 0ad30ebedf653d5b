"""What a worker runs: a model's backend, and the executor that runs batches through it.

A packaged `.mar` carries this package to stock TorchServe. So importing `loader.py` may need only
what `models/packaging.py` bundles, torch, NumPy, PyYAML, orjson, `ts` and sagemaker_inference. Any
other library is imported when a model or a request needs it.
"""
