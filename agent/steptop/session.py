"""Installs and removes the agent."""
