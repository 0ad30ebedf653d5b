"""Start-up order, signals, child processes, and the life of each model."""
