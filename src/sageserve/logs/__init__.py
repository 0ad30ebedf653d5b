"""The log: its output, its formats, and the events that the `sageserve` command reads."""
