"""Open prompts and logged chat requests."""
