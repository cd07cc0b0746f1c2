"""The operations that users call: attention, merging, matrix products and their gradients."""
