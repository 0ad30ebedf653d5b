"""Finding out what a model folder holds, without running any of it."""
