"""Studies on fixed splits: MAML, GRPO and augmentation."""
