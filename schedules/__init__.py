"""Decides what runs when. Pure functions from document lengths to a plan; no torch. Internal to megapack."""
