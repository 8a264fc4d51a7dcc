"""Starts and ends runs, for ``steptop run`` and ``steptop.watch()``. Quick to import."""


class LaunchError(ValueError):
    """Bad input, found before anything has started. The text is one line for the user."""
