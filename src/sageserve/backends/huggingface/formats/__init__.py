"""The shapes of body that callers send. A format only translates to and from a task."""
