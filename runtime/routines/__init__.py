"""Routines: graphs that are recorded once, and run again on other arrays without registering them.

Unlike a captured graph, a routine is not tied to its data, and needs no compiler.
"""
