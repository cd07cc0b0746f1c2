"""Cutting a checked attention call into tiles, each of which becomes one or more tasks."""
