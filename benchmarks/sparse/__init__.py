"""The error of sparse_attn_func on a model's activations, against its speed: python -m benchmarks.sparse --help.

Layers from any other source go the same way:

    found = errors.measure({"a name": layers}.items(), [0.1, 0.2], "what the layers are")
    results.write(Path("errors.json"), results.Results(errors=found))
"""
