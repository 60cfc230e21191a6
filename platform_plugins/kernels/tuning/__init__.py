"""Looks for faster launch settings on the card at hand, for `selftest --tune`."""
