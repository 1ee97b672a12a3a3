"""Measuring the local devices for the simulator."""
