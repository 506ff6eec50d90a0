"""What we ask of torch beyond its public API."""
