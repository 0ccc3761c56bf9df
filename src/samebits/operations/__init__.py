"""From a request and the shapes of its operands to a problem that any target can run."""
