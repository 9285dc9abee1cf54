"""The one exception for input that this package turns down."""


class RefusalError(ValueError):
    """Its message names the argument or file, the cause and what is allowed, and needs no trace."""
