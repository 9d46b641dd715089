"""Any image-text model that transformers runs, with no code for its family."""
