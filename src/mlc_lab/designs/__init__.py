"""What an experiment asks of a learner."""
