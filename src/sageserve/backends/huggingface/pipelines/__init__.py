"""Our own pipelines, for sentence embeddings and for the tasks that transformers 5 has dropped."""
