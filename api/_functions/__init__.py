"""The functions that users call. Each goes to a framework's operator, or straight to `_ops`."""
