"""The comparisons. Each says what it needs of a subject, and none knows what kind of subject it has."""
