"""`SAGESERVE_STOCK_WORKER`: archives on TorchServe's own worker, with requests through its JVM."""
