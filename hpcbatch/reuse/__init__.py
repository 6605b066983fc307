"""--reuse: finds the answers of an old run that a new run asks for again. It runs wherever the new run is planned."""
