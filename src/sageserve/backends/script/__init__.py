"""A user's inference script, whose hooks override steps of a backend."""
