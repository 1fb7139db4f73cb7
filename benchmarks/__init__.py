"""Speed and accuracy measurements. Run them in a checkout, on an idle machine."""
