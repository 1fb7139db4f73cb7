"""Episodes and datasets on disk."""
