"""What the causes cost, and which change to transformers reproduces them. These run after the checks."""
