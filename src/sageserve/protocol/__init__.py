"""What the `serve` process and its workers say to each other."""
