"""What runs on the login node: submit, run, resume, retry, init, exec and doctor."""
