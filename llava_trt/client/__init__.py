"""Speaking to OpenAI-compatible servers, and to what each offers beyond that API."""
