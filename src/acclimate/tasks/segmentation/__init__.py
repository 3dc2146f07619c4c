"""One class a pixel: the task, its masks in and out, and running a network on images of any size."""
