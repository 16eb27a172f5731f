"""PyTorch's private names and ambient state."""
