"""The commands. Nothing on the path of a call imports them, and each imports torch only when it runs."""
