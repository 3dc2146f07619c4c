"""What a model remembers of a domain's images. None of it holds an image."""
