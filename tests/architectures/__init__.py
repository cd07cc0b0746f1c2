"""Shrunken copies of every architecture in Transformers, run on Startile and on eager attention."""
