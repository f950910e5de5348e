"""The public functions, one to a module. Each turns its arguments into a task, and runs that."""
