"""The IR: its classes, its table of operations, its text form and its rules."""
