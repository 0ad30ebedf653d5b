"""Generates text for many callers at once, with their sequences in shared steps of the model.

A request's own thread does all that concerns text, in `jobs`. One thread for the worker does all
that concerns the model, in `shared_steps`.
"""
