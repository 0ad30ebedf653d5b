"""What a worker runs: a model's backend, and the executor that runs batches through it."""
