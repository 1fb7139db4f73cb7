"""The study kind `episodes`: networks that train from random weights, compared on equal terms."""
