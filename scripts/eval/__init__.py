"""The commands that evaluate learners."""
