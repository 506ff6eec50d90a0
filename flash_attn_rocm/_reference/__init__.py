"""The specification of attention in plain PyTorch, and the problems to try it on. It uses none of our kernels."""
