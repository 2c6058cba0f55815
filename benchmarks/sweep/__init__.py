"""Times every kind of model and request through HTTP, and compares each with its bound."""
