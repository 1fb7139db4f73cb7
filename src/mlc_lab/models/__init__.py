"""Networks, their decoding and their checkpoints."""
