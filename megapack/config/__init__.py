"""Typed config: composed by Hydra at the entry point, and plain dataclasses from there on."""
