"""One pass to a module. Each changes a program in place."""
