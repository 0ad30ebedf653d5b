"""The server's settings, and each model's own."""
