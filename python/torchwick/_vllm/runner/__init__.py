"""A rank's worker, which carries out the scheduler's steps."""
