"""The report of a trace: one page that needs no network."""
