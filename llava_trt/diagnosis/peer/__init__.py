"""Another engine, or a recording of one, as the reference. Nothing here runs transformers."""
