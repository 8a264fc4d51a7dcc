"""A run on another host, through a relay that the user's own ``ssh`` or command starts there."""
