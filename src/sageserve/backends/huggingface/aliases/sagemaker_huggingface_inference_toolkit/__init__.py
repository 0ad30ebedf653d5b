"""The names that scripts import from AWS's Hugging Face toolkit."""

IS_SAGESERVE = True
