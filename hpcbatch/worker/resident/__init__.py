"""A driver and replicas without Ray, which keep their engines from one launch to the next. Processor uses them."""
