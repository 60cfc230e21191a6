"""Which platform serves, and the base classes of ours."""
