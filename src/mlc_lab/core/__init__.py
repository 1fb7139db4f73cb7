"""The types that join the stages: pairs, episodes, parses, conditions and learners."""
