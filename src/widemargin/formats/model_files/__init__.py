"""widemargin's own model files, and their migrations."""
