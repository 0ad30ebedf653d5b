"""Generates text for many callers at once, with their sequences in shared steps of the model."""
