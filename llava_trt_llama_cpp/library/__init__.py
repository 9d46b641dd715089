"""The code that calls llama.cpp. It runs only in the worker's process."""
