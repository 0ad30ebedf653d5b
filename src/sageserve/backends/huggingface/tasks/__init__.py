"""The tasks. Each declares its parameters and bounds, checks inputs, and calls its pipeline."""
