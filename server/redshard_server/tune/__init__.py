"""Measures launch configurations on the device at hand, and keeps what was fastest."""
