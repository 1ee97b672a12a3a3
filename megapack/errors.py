"""The error that a user can fix."""


class UserError(Exception):
    """A mistake in config or data. The message names the key or file, the cause and the fix; no traceback is shown."""
