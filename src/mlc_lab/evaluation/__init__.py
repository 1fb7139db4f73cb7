"""From a learner's answers to numbers and result files."""
