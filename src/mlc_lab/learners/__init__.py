"""What evaluation needs from a learner."""
