"""The engines, which decide when a batch is due, which worker takes it, and when one is wanted."""
