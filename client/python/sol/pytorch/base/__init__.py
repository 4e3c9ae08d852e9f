"""PyTorch's tensors, switches and memory, as the rest of the adapter sees them."""
