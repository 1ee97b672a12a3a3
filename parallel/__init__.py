"""Moves tensors: between ranks, and between a device and its host. Internal to megapack."""
