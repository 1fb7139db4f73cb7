"""What an item of `--models` means. Only a network makes this import torch."""
