"""What the causes cost, and why they arose. These run after the verdict has named them."""
