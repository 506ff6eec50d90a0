"""The folder that `run` puts on PYTHONPATH. Any Python may import its modules, however old."""
