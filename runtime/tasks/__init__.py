"""Codelets, the jobs that stand for submitted tasks, and the dependencies between jobs."""
