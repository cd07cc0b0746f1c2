"""The synchronous core, which decides when each task runs, and the policies that decide where."""
