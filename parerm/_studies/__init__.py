"""Studies that run the real solvers many times: ``compare`` and ``coverage``."""
