"""The widemargin command."""
