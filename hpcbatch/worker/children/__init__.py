"""The processes that run a user's hooks and programs, so that code which crashes, hangs or leaks costs only its row."""
