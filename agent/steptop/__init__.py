"""top for a PyTorch training loop."""
