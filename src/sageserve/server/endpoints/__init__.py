"""The two kinds of endpoint, their models, and the memory that those may take."""
