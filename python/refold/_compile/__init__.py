"""The `torch.compile` backend, and its table of compiled bodies."""
