"""What a diagnosis is asked: its arguments, and the rows or the prompt."""
