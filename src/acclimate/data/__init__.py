"""Finding, decoding, labelling and batching the user's images."""
