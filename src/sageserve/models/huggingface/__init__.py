"""A Hugging Face model's files: finding, checking and downloading them, without transformers."""
