"""Loading a Hugging Face folder as a pipeline, with its task and its adapter."""
