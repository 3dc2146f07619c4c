"""Semantic segmentation: the task, reading and writing masks, and running a network on images of any size."""
