"""The C extension, and what it takes."""
