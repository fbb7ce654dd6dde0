"""The eager PyTorch reference that every artifact is compared with."""
