"""A judged diagnosis in words, as JSON and as a page."""
