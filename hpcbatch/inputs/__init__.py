"""Reading the input: finding files, cutting them into shards, and turning rows into prompts."""
