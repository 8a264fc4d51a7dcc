"""Where a viewer gets a run from: a collector, a remote relay or a recording."""
