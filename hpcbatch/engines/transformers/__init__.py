"""The transformers engine. It imports PyTorch only when it starts, so a login node can load it."""
