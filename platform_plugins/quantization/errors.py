class CheckpointError(ValueError):
    """The checkpoint is damaged, or is in a variant that cannot be served."""
