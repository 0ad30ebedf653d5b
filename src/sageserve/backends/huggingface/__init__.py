"""The backend for `save_pretrained` folders, with the formats of AWS's Hugging Face toolkit."""
