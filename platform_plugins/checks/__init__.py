"""Checks for output that is finite and wrong, which need no second copy of the model.

A check is a generator: it yields requests and is sent their answers. So the audit runs
it inside the engine, and the doctor over HTTP. Nothing here imports torch or vLLM.
"""
