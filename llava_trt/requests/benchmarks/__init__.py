"""Multiple-choice questions, and the prompts with which they are put."""
