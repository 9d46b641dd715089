"""Reading what a model is asked: benchmarks, logs and single prompts."""
