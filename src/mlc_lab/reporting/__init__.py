"""Results as figures, tables and a page."""
