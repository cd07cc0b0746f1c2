"""Checking the arguments of an attention call, and turning them into one frozen `Options`."""
