"""Vector code for the host, on all its cores."""
