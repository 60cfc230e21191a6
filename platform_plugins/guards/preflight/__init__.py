"""Refuses, by name, weights that can only give garbage.

It looks at the loaded model, which is fast on the device, and goes back to the
checkpoint only to find the name of something that is wrong.
"""
