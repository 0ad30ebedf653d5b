"""The import names of AWS's toolkit. They come last on the path, so an installed one wins."""
