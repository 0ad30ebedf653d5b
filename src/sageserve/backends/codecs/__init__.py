"""Readers of request bodies and writers of reply bodies."""
