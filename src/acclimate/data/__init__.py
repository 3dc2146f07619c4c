"""From whatever the user has to batches of images."""
