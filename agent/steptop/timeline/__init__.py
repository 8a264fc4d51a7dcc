"""Turns the raw boundaries that agents send into steps, passes and loops with their costs."""
