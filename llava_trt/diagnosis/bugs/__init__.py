"""Naming a bug: change transformers until it reproduces the subject, then check on other prompts."""
