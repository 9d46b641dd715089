"""Running a step on a model in this process, and keeping what it gave."""
