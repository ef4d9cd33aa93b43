"""Saving a run, and opening those of every release."""
