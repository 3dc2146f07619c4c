"""Object detection: the task, its label formats, and its metrics."""
