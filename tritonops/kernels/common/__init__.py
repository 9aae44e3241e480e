"""What all kernels share: how they are launched, how tensors reach them, and how they are tuned."""
