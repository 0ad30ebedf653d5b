"""A model's queue and workers. Every request takes its way through here, on both engines."""
