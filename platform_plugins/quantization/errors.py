from platform_plugins.refusals import Refusal


class CheckpointError(Refusal, ValueError):
    """The checkpoint is damaged, or is in a variant that cannot be served."""
