"""Checkpoints that load under any layout."""
