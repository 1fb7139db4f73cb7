"""Language models as learners: a prompt for each query, and an answer read from each reply."""
