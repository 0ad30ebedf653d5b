"""Runs tokenised texts through an encoder: singly, padded in groups, or packed with no padding."""
