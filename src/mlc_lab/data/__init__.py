"""Episodes: their type, their files and their samplers."""
