"""Which kernel serves a call on a GPU: the loop, the tuned tiling, and the check on first use."""
